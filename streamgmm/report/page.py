"""The report: one HTML page that needs nothing but itself."""

import base64
import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from streamgmm.online.alerts import percent
from streamgmm.report import drawing
from streamgmm.report.axes import Dates
from streamgmm.report.charts import Histogram
from streamgmm.report.colours import colour_of
from streamgmm.report.contents import Contents
from streamgmm.report.since import Since
from streamgmm.report.survey import Fitted, Survey

_SCRIPTS = ("table.js", "labels.js", "timeline.js")


def write_report(
    model: Fitted,
    path: str | os.PathLike[str],
    x: Any = None,
    *,
    ids: Sequence[Any] | None = None,
    texts: Sequence[str | None] | None = None,
    times: Any = None,
    segments: Any = None,
    since: str | int | date | timedelta | None = None,
) -> None:
    """Describe the model and the rows `x` (N, D), or without them the traffic that the model has had.

    `since` is where the period starts: a date, a length such as "7d", or without times a row number.
    """
    start = None if since is None else Since.parse(since)
    Path(path).write_bytes(render(Survey.of(model, x, ids, texts, times, segments), start))


def render(survey: Survey, since: Since | None = None) -> bytes:
    script = "\n".join(map(_template, _SCRIPTS))
    template = _environment().get_template("page.html")
    html = template.render(
        page=Contents(survey, since),
        map_size=(drawing.WIDTH, drawing.HEIGHT),
        scores=Histogram.of(survey),
        written=datetime.now(UTC),
        style=_template("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return html.encode(errors="replace")  # a text may hold half a surrogate pair


def _template(name: str) -> str:
    return (files("streamgmm.report") / "templates" / name).read_text(encoding="utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "number": "{:,.0f}".format,
        "colour": colour_of,
        "factor": _factor,
        "time": Dates().point,
    }
    return environment


def _factor(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 9.95 else f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2g}"
