"""Processes of the command that start at once, because they are forked from one that has imported everything.

Each is a real process, with its own environment, folder, signals and exit. Only what a library reads when it
is imported, such as OMP_NUM_THREADS, cannot be set for it.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
from importlib import import_module
from threading import Lock

from stream_helpers import Process, eventful_stream, wait_for

QUICK_EXIT = "STREAMGMM_TEST_QUICK_EXIT"
"""With this variable, a process ends after its threads and exit handlers, and tears no module down."""

_IMPORTED = (
    "streamgmm.cli",
    "streamgmm.connectors.files.source",
    "streamgmm.connectors.kafka.confluent",
    "streamgmm.connectors.kafka.kafka_python",
    "streamgmm.pipeline.consume",
)


class ForkServer:
    """It first runs a stream through the `model` file, which loads Numba's loops."""

    def __init__(self, model):
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")  # a fork keeps only one
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(
            [sys.executable, __file__, model], env=os.environ | one_thread, **pipes
        )
        self._lock = Lock()

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())

    def close(self):
        with self._server:
            self._server.kill()


class ForkedProcess(Process):
    """`streams` maps 0 and 1 to the paths, such as named pipes, for standard input and output."""

    def __init__(self, server, arguments, log_path, cwd, env, streams=None):
        self._log_path = log_path
        log_path.touch()
        streams = {0: os.devnull, 1: os.devnull, 2: log_path} | (streams or {})
        pid = server.ask(arguments=list(map(str, arguments)), streams=streams, cwd=cwd, env=dict(env))
        self.child = _Child(server, pid)


class _Child:
    """As much of `Popen` as tests use. Only the server, which is its parent, can wait for it."""

    def __init__(self, server, pid):
        self._server, self.pid, self.returncode = server, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=60):
        wait_for(lambda: self.poll() is not None, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(model):
    """Returns only in a new process, with the request for it."""
    for name in _IMPORTED:
        import_module(name)
    import_module("streamgmm.online.model").Model.load(model).process(eventful_stream())
    gc.freeze()
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def _run_command(arguments, streams, cwd, env):
    os.chdir(cwd)
    for descriptor, path in streams.items():
        os.dup2(opened := os.open(path, os.O_WRONLY if int(descriptor) else os.O_RDONLY), int(descriptor))
        os.close(opened)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module("streamgmm", run_name="__main__")


def _exit_quickly():
    if status is not None and QUICK_EXIT in os.environ:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    status = None
    atexit.register(_exit_quickly)  # before the command's handlers, and so it runs after them
    try:
        _run_command(**_serve(sys.argv[1]))
    except SystemExit as ending:
        status = ending.code
        raise
