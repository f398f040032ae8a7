"""The page as a reader meets it, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from report_helpers import WIDTH, fields_of_week, many_topics, messages, stream

from streamgmm.online.model import Model
from streamgmm.options import FitOptions
from streamgmm.report import write_report

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PAGES, WIDE, NARROW = ("incident", "input", "fit", "themes"), 1280, 390
MARKUP = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def folder(browser, tmp_path_factory):
    """With a report for each of PAGES."""
    folder, (x, texts, _) = tmp_path_factory.mktemp("pages"), messages(1500, (1, 1, 1))
    model = Model.fit(x, FitOptions(n_components=3), texts=texts)
    write_report(model, folder / "fit.html")

    stream(model, [(1, 1, 1), (1, 1, 1)], 2100)
    x, texts, _ = messages(2100, (10, 5, 1, 2), seed=9)
    x[-400::2] += 3 * np.random.default_rng(0).normal(size=(200, WIDTH))
    texts[-400::2] = [f"junk {MARKUP}"] * 200
    model.process(x, texts=texts, fields=fields_of_week(2, 2100))
    write_report(model, folder / "incident.html")

    x, texts, topics = many_topics(5, 5, 1500)
    model, kept = Model.fit(x, FitOptions(n_components=25), texts=texts), topics >= 6
    write_report(model, folder / "input.html", x[kept], times=fields_of_week(0, 1500).times[kept])

    x, texts, topics = many_topics(12, 5, 2400)
    texts = [
        {0: "green tea, café", 1: "a steady hand", 2: "绿茶很好"}.get(t, text)
        for t, text in zip(topics, texts, strict=True)
    ]
    model = Model.fit(x, FitOptions(n_components=60), texts=texts)
    for week in range(2):
        model.process(many_topics(12, 5, 2400, week + 1)[0], fields=fields_of_week(week, 2400), learn=False)
    write_report(model, folder / "themes.html")
    return folder


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def visit(tab, folder):
    """Opens a report, and fails the test on any error in it or request from it."""
    problems = []

    def note(event):
        problems.append(str(event))

    for kind in ("pageerror", "console", "request"):
        tab.on(kind, note)

    def open_report(name, width=WIDE, fragment=""):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto("about:blank")
        tab.goto((folder / f"{name}.html").as_uri() + fragment)
        return tab

    yield open_report
    for kind in ("pageerror", "console", "request"):
        tab.remove_listener(kind, note)
    assert [problem for problem in problems if folder.as_uri() not in problem] == []


def shown(page, what="row.dataset.cluster"):
    return page.eval_on_selector_all("#clusters tbody tr:not([hidden])", f"rows => rows.map(row => {what})")


def is_on_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box is not None and 0 <= box["y"] < 800


def test_it_opens_on_the_open_incident_and_the_topics_over_time(visit):
    page = visit("incident")
    assert "Burst of anomalies" in page.inner_text(".warnings")
    assert all(
        is_on_screen(page, part) for part in (".warnings", ".traffic", ".mark", ".topic:has-text('invoice')")
    )
    page.hover(".traffic .plot")
    assert "Jan 2024" in page.inner_text("#readout")
    page.click(".mark >> nth=0")
    incident = page.inner_text("#incidents li")
    assert is_on_screen(page, "#incidents li")
    assert all(
        part in incident
        for part in ("open now", "Jan 2024", "rows affected so far", "fit no cluster", "north", MARKUP)
    )
    page.click("#strangest summary")
    assert page.locator("#strangest time:visible").count() == 20
    assert MARKUP in page.inner_text("#strangest")
    assert page.title() != "ran"


def test_a_fit_alone_has_no_timeline_and_no_trend(visit):
    page = visit("fit")
    assert page.locator("#timeline, .trend").count() == 0
    assert len(shown(page)) == page.locator(".projection ellipse").count() == 3


def test_the_rest_of_a_list_can_be_opened(visit):
    page = visit("input")
    assert page.locator("#falling li:visible").count() == 3
    page.click("text=3 more falling")
    assert page.locator("#falling li:visible").count() == 6
    page.click("#more")
    assert len(shown(page)) == page.locator(".diagram ellipse").count() == 25


@pytest.mark.parametrize("width", [WIDE, NARROW])
@pytest.mark.parametrize("name", PAGES)
def test_all_is_on_the_screen_and_each_label_is_its_own_and_covers_nothing(visit, name, width):
    page = visit(name, width)
    outside = page.evaluate("""() => {
        document.querySelectorAll("details").forEach(details => details.open = true);
        const isOutside = (box) => box.left < 0 || box.right > innerWidth + 1;
        const all = [...document.querySelectorAll("main :not(svg *), ellipse")];
        return all.filter(e => isOutside(e.getBoundingClientRect())).map(e => e.outerHTML);
    }""")
    assert outside == []
    labels = page.evaluate("""() => [...document.querySelectorAll(".map-label:not([hidden])")].map(label => {
        label.scrollIntoView({block: "center"});
        const box = label.getBoundingClientRect();
        const stackAt = (x, y) => document.elementsFromPoint(box.x + x * box.width, box.y + y * box.height);
        const stacks = [0.03, 0.25, 0.5, 0.75, 0.97].flatMap(x => [stackAt(x, 0.1), stackAt(x, 0.9)]);
        const key = label.dataset.theme ? "theme" : "cluster";
        const shape = `svg [data-${key}="${label.dataset[key]}"] :is(ellipse, circle)`;
        const own = document.querySelector(shape).getBoundingClientRect();
        return {
            is_hit: stacks.every(stack => stack[0].closest("a") === label),
            covers: stacks.flat().some(e => e.matches("ellipse, circle")),
            gap: Math.max(
                own.left - box.right, box.left - own.right, own.top - box.bottom, box.top - own.bottom,
            ) - own.width / 8,
        };
    })""")
    assert len(labels) >= page.locator(".map-label").count() * (0.9 if width == WIDE else 0.5)
    assert [label for label in labels if not label["is_hit"] or label["covers"] or label["gap"] > 8] == []


def test_a_label_leads_to_its_cluster_even_while_the_filter_hides_that(visit):
    page = visit("input")
    page.fill("#search", "topic24x")
    label = page.locator(".map-label.filtered:visible").first
    word = label.inner_text().split(",")[0]
    label.click()
    assert word in page.inner_text("tr:target")
    assert is_on_screen(page, "tr:target")
    assert page.input_value("#search") == ""


def test_an_address_leads_to_a_row_beyond_the_first_page(visit):
    last = visit("themes").get_attribute("#clusters tbody tr:last-child", "id")
    assert is_on_screen(visit("themes", fragment=f"#{last}"), f"#{last}")


def test_the_filter_finds_the_starts_of_words_in_any_order(visit):
    page = visit("themes")
    for query, count in {
        "tea": 1,
        "CAFE gre": 1,
        "steady": 1,
        "茶": 1,
        "theme7x": 5,
        "topic36x theme7": 1,
        "17": 1,
    }.items():
        page.fill("#search", query)
        assert len(shown(page)) == page.locator("svg [data-cluster]:not(.filtered)").count() == count, query
    assert shown(page) == ["17"]
    page.fill("#search", "tea hand (")
    assert (shown(page), page.inner_text("#found")) == ([], "No cluster matches the filter.")
    page.click("#clear")
    assert page.inner_text("#found") == "15 of 60 clusters"


def test_a_theme_leads_to_its_clusters(visit):
    page = visit("themes")
    for link in ("#themes a:has-text('theme7x')", ".map-label:has-text('theme7x')"):
        page.fill("#search", "tea")
        page.click(link)
        assert ["theme7x" in text for text in shown(page, "row.textContent")] == [True] * 5
        assert is_on_screen(page, "#search")


def test_sorting_by_trend_goes_by_the_ratio_and_a_new_cluster_has_one(visit):
    page = visit("incident")
    page.click("th >> text=Trend")
    assert shown(page, "row.querySelector('.words').textContent.split(',')[0]") == [
        "invoice",
        "parcel",
        "refund",
        "password",
    ]
    new, rise, steady, fall = shown(page, "row.innerText")
    assert all(
        part in text
        for part, text in (("new", new), ("▲", new), ("▲ 1.", rise), ("steady", steady), ("▼ 0.1", fall))
    )


def test_sorting_goes_back_to_the_first_row(visit):
    page = visit("themes")
    page.click("#more")
    page.locator("#clusters tbody tr").nth(35).scroll_into_view_if_needed()
    page.click("th >> text=Cluster")
    assert shown(page)[:3] == ["0", "1", "2"]
    assert is_on_screen(page, "#cluster-0")


def test_the_table_and_the_map_take_few_tab_stops(visit):
    page = visit("themes")
    page.focus("#theme")
    for _ in range(8):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('#clusters, #map')") is None


@pytest.mark.parametrize("name", ["incident", "themes"])
def test_all_text_has_the_contrast_that_wcag_asks_for(visit, name):
    pairs = visit(name).evaluate("""() => {
        const paint = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
        const rgb = (colours) => {
            for (paint.fillStyle of colours) paint.fillRect(0, 0, 1, 1);
            return [...paint.getImageData(0, 0, 1, 1).data].slice(0, 3);
        };
        const behind = (e) =>
            e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : ["white"];
        const withText = [...document.body.querySelectorAll(":not(svg *, script)")].filter(
            e => [...e.childNodes].some(node => node.data?.trim()));
        return withText.map(e => [rgb([getComputedStyle(e).color]), rgb(behind(e))]);
    }""")
    channels = np.array(pairs) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    assert (luminance.max(1) / luminance.min(1)).min() >= 4.5
