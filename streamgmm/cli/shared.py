"""Options that several commands take. Each decorator hands its command one argument."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from streamgmm.options import COVARIANCE_TYPES, INIT_METHODS, FitOptions, StreamOptions

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

URL = re.compile(r"\s*[\w+]+://")

_FIT = FitOptions()
_STREAM = StreamOptions()


class LocalPath(click.Path):
    """As a path, s3://bucket/x would silently be a folder named "s3:"."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if URL.match(str(value)):
            self.fail("must be a local path, not a URL", param, ctx)
        return Path(os.fsdecode(super().convert(value, param, ctx)))


def bundle(argument: str, build: Callable[..., Any], *options: Decorator) -> Decorator:
    """A decorator that adds click `options`, and passes `argument=build(**their values)` in their place."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> Any:
            own = {name: values.pop(name) for name in names}
            return command(**values, **{argument: build(**own)})

        wrapper: Any = call
        wrapper.__click_params__ = list(getattr(command, "__click_params__", []))
        earlier = len(wrapper.__click_params__)
        for option in reversed(options):
            option(wrapper)
        names = [parameter.name for parameter in wrapper.__click_params__[earlier:]]
        return call

    return decorate


def _parse_count(value: str) -> int | str:
    if value.lower() == "auto":
        return "auto"
    if not value.isdecimal() or not int(value):
        raise ValueError(f"{value!r} is neither a count from 1 up nor 'auto'")
    return int(value)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _use_hardware(device: str, threads: int | None) -> str:
    if threads is not None:
        import torch

        torch.set_num_threads(threads)
    return device


_FITTING = (
    click.option("--rank", type=int, show_default="from the data", help="Directions of a lowrank cluster."),
    click.option(
        "--init", type=click.Choice(INIT_METHODS, case_sensitive=False), default=_FIT.init, help="Seeding."
    ),
    click.option("--seed", default=_FIT.seed, help="The same seed and rows give the same model."),
    click.option("--max-iter", default=_FIT.max_iter, help="Most EM iterations."),
    click.option(
        "--tol",
        type=float,
        show_default="from the data",
        help="Stop when the mean log-likelihood gains less than this.",
    ),
    click.option("--n-init", default=_FIT.n_init, help="Restarts; the best is kept."),
    click.option("--reg-covar", type=float, show_default="from the data", help="Added to each variance."),
    click.option(
        "--prior-strength",
        type=float,
        show_default="from the data",
        help="Shrinkage of the covariances; 0 is plain maximum likelihood.",
    ),
    click.option("--normalize", is_flag=True, help="Scale each row to unit length."),
    click.option("--variational", is_flag=True, help="Let clusters that the data does not need fade out."),
)

fitting_options = bundle("fit_options", FitOptions, *_FITTING)
"""Passes `fit_options: FitOptions`, for a command that sets the number and shape of the clusters itself."""

model_options = bundle(
    "fit_options",
    FitOptions,
    click.option(
        "-k",
        "--n-components",
        type=_parse_count,
        default=_FIT.n_components,
        metavar="N|auto",
        help="Number of clusters.",
    ),
    click.option(
        "--covariance-type",
        type=click.Choice(COVARIANCE_TYPES, case_sensitive=False),
        default=_FIT.covariance_type,
        help="Shape of the clusters.",
    ),
    *_FITTING,
)
"""Passes `fit_options: FitOptions`."""

hardware_options = bundle(
    "device",
    _use_hardware,
    click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N."),
    click.option("--threads", type=click.IntRange(min=1), show_default="one a core", help="CPU threads."),
)
"""Sets the thread count and passes `device: str`."""

_false_alarm_rate = click.option(
    "--false-alarm-rate",
    type=float,
    show_default=f"the model's, at first {_STREAM.false_alarm_rate}",
    help="Share of normal rows that are flagged as anomalies.",
)

scoring_options = bundle("stream_changes", _given, _false_alarm_rate)
"""Passes `stream_changes: dict`: the fields of `StreamOptions` that the user set."""

learning_options = bundle(
    "stream_changes",
    _given,
    _false_alarm_rate,
    click.option(
        "--half-life",
        type=float,
        metavar="ROWS",
        show_default=f"the model's, at first {_STREAM.half_life:,.0f}",
        help="A row counts half as much this many rows later.",
    ),
    click.option(
        "--fixed-k/--no-fixed-k",
        default=None,
        show_default="the model's, at first not fixed",
        help="Hold the number of clusters.",
    ),
    click.option(
        "--max-clusters",
        type=int,
        show_default=f"the model's, at first {_STREAM.max_clusters}",
        help="Limit on the number of clusters.",
    ),
    click.option(
        "--max-junk",
        type=float,
        show_default=f"the model's, at first {_STREAM.max_junk}",
        help="Share of the rows that may be junk before an anomaly_burst pages.",
    ),
    click.option(
        "--learn-share",
        type=float,
        show_default="the model's, at first 1",
        help="Learn and alert from this share of the rows. With --no-records, the rest are not even scored.",
    ),
)
"""Like `scoring_options`, for a command that learns."""
