"""What every command shares: its log, its environment variables, one-line errors and exit codes."""

import atexit
import errno
import gc
import io
import logging
import os
import re
import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import click

from streamgmm.errors import OptionError, StreamGMMError

EXIT_INTERRUPTED = 128 + signal.SIGINT
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")  # from torch


class Subgroup(click.Group):
    """Each option of its commands has an environment variable, and is refused if it is given twice."""

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        # Click would put the command's name into each variable; one name should serve all commands.
        for option in cmd.params:
            if isinstance(option, click.Option) and option.envvar is None:
                option.envvar = "STREAMGMM_" + _long_name(option).lstrip("-").replace("-", "_").upper()
        super().add_command(cmd, name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest


class Group(Subgroup):
    """Exits 0 on success, 1 on a failure, 2 on a wrong command line, and 130 when interrupted."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As a process of its own, where collecting garbage would spend seconds on torch's modules."""
        gc.set_threshold(50_000)
        atexit.register(_skip_last_collection)
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        _log_to_stderr(ctx)
        _spin_briefly()
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a name's letters
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)
        except Exception as error:
            if isinstance(error, BrokenPipeError) and error.filename in (None, "/dev/stdout"):
                _discard(sys.stdout)  # the reader has all it wants, as with `| head`
                ctx.exit(0)
            if _is_out_of_memory(error):
                remedy = "give it more, or use fewer clusters, a simpler covariance or smaller batches"
                raise click.ClickException(f"out of memory; {remedy}") from error
            if isinstance(error, OptionError):
                name, complaint = error.args
                raise click.ClickException(_one_line(f"--{name.replace('_', '-')} {complaint}")) from error
            if isinstance(error, StreamGMMError | OSError):
                raise click.ClickException(_one_line(str(error))) from error
            raise


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # whose bindings would list all that is not freed as leaks
        gc.freeze()


def _long_name(option: click.Parameter) -> str:
    return max(option.opts, key=len)


def _refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """Click would keep the last value, and drop the others without a word."""
    given: list[click.Parameter] = []
    with suppress(click.UsageError):  # which the command's own parsing reports
        _, _, given = ctx.command.make_parser(ctx).parse_args(list(args))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            raise click.UsageError(f"{_long_name(option)} takes one value, but is given {count} times", ctx)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError):
        return bool(_OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def _discard(stream: TextIO) -> None:
    """From now on, and also when Python flushes it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _spin_briefly() -> None:
    """torch's idle threads spin for milliseconds, which is ten times slower once the cores are shared.

    Never spinning is twice as slow when they are not. OpenMP reads this once, when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


class _StderrHandler(logging.Handler):
    """Looks standard error up for each line, so that a live display can keep its place below the log."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        clear = "\x1b[K" if sys.stderr.isatty() else ""  # the status line may be there
        try:
            print(f"{clear}{level}{_one_line(record.getMessage())}", file=sys.stderr, flush=True)
        except BrokenPipeError:  # the records matter more than the log
            _discard(sys.stderr)
        except OSError:  # a full disk may have room for the next line
            pass


def _one_line(message: str) -> str:
    """Messages quote ids and broken rows, which must not forge a log line or drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], message)


def _log_to_stderr(ctx: click.Context) -> None:
    if sys.stderr is None:  # closed from the start, so the next file to be opened would take its place
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    logger, handler = logging.getLogger("streamgmm"), _StderrHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
