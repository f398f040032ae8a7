import itertools
import logging
import os
from contextlib import closing
from functools import partial

import pytest
from click.testing import CliRunner
from fork_server import ForkedProcess, ForkServer
from stream_helpers import KNOWN_TOPICS, Process, draw, eventful_stream

from streamgmm.cli import main

# As the command does, and before torch is imported: the test processes share the cores.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
if "PYTEST_XDIST_WORKER" in os.environ:  # a test of threads asks for its own
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
logging.getLogger("streamgmm.compiling").disabled = True  # or a test's log would depend on Numba's cache


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a broker, a pair of ranks, or a file's fixtures and loops run in one process."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(
            pytest.mark.xdist_group(folder if folder in ("kafka", "distributed") else item.path.stem)
        )


@pytest.fixture(autouse=True)
def _no_options_from_the_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("STREAMGMM_") and not name.startswith("STREAMGMM_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == code, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def fork_server(known_model):
    with closing(ForkServer(known_model)) as server:
        yield server


@pytest.fixture
def spawn(tmp_path, fork_server):
    """Start the command as a `Process`, killed after the test. `Popen`'s options need a new interpreter."""
    started, numbers = [], itertools.count()  # threads call this

    def start(*arguments, env=None, streams=None, **options):
        log, env = tmp_path / f"process-{next(numbers)}.log", env or os.environ | {"OMP_NUM_THREADS": "1"}
        kind = Process if options else partial(ForkedProcess, fork_server, streams=streams)
        started.append(process := kind(arguments, log, cwd=tmp_path, env=env, **options))
        return process

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def known_model(tmp_path_factory):
    """A model file that knows the topics which `stream_helpers.draw` gives by default."""
    from streamgmm.online.model import Model
    from streamgmm.options import FitOptions

    path = tmp_path_factory.mktemp("known") / "model.safetensors"
    model = Model.fit(draw(4000, seed=0), FitOptions(n_components=len(KNOWN_TOPICS)))
    model.save(path)
    model.process(eventful_stream())  # fills Numba's cache, so that no test waits for a process to compile
    return path
