"""Through the real Apprise, to mocks on loopback."""

import re
import sys
from html.parser import HTMLParser

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack
from apprise.url import URLBase
from destination_helpers import MARKUP, SECRET, bodies, deliver, ending, incident, notice
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown import markdown

from streamgmm.connectors.destinations.wording import as_plain_text


@pytest.fixture
def urls(server, monkeypatch):
    monkeypatch.setattr(URLBase, "throttle", lambda *arguments, **options: None)
    monkeypatch.setattr(NotifySlack, "webhook_url", server.url)
    monkeypatch.setattr(NotifyDiscord, "notify_url", server.url)
    server.judge = lambda request, data: (200, "ok")
    return {
        "mattermost": f"mmost://{server.address}/{SECRET}",
        "slack": "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "discord": f"discord://{'1' * 24}/{'t' * 64}",
    }


@pytest.mark.parametrize("service", ["mattermost", "slack", "discord"])
def test_users_text_arrives_as_text(server, urls, service):
    deliver(urls[service], incident(text=MARKUP, segment="@here", cluster_name="<b>x</b>"), with_text=True)
    (body,) = bodies(server)
    text = body.get("content") or body.get("text") or body["attachments"][0]["text"]
    assert all(word in text for word in ("junk", "everyone", "here", "evil", "Keywords: card"))
    assert not re.search(r"@\w|<[!/\w]|\]\(|://|\*\*|`|\n#|www\.evil", text)


def test_chat_gets_notices_and_endings_but_no_text_unless_asked(server, urls):
    deliver(urls["mattermost"], notice(cluster_id=3), incident(), ending(incident()))
    new, firing, resolved = (body["text"].splitlines() for body in bodies(server))
    assert new == ["new_cluster/1", "something new", "Row: 1", "Cluster: 3"]
    assert firing == ["anomaly_burst/7 firing", "junk", "Segment: acme", "Cause: strays", "Row: 7"]
    assert resolved[:2] == ["anomaly_burst/7 resolved", "over"]


def test_a_failure_is_retried_and_a_rejection_shows_its_reason(server, urls, caplog):
    server.statuses = [503]
    server.judge = lambda request, data: (
        (400, f"no_such_channel {request.path}") if b"/1" in data else (200, "")
    )
    deliver(urls["mattermost"], notice(1), notice(2))
    assert [status for status, _, _ in server.requests] == [503, 400, 200]
    ours = " ".join(record.getMessage() for record in caplog.records if record.name == "streamgmm")
    assert "no_such_channel" in ours
    assert "s3cr3t" not in ours


@pytest.mark.parametrize("service", ["mattermost", "slack"])
def test_a_retry_waits_for_as_long_as_the_service_asks(server, urls, waits, service):
    server.statuses, server.headers = [429, 503], {"Retry-After": "120"}
    deliver(urls[service], notice())
    assert waits == [120, 120]
    assert len(bodies(server)) == 1


def test_without_apprise_the_error_names_the_extra(cli, command, urls, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "streamgmm[chat]" in cli(*command, "--alerts", urls["mattermost"], code=1).stderr


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"*_`[]()<>!#\\\n ab/:", "__", "http://a.bc", "<b>"])).map("".join))
@example(MARKUP)
def test_a_markdown_parser_finds_no_markup_in_plain_text(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(markdown(f"Sample: {as_plain_text(text)}"))
    assert tags == ["p"]
