"""The pause in which Numba compiles is explained, and is not repeated."""

import subprocess
import sys

PROGRAM = """
import logging
from streamgmm.mixture.compiling import compiled

def double(x):
    return 2 * x

logging.basicConfig(level=logging.INFO)
double.__module__ = "streamgmm.mixture.compiling"
double = compiled(double)
assert (double(1), double(0.5)) == (2, 1)
"""


def test_only_the_first_run_says_that_it_compiles_and_only_once(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    logs = [
        subprocess.run([sys.executable, program], capture_output=True, check=True).stderr for _ in range(2)
    ]
    assert [log.count(b"compiling for this processor") for log in logs] == [1, 0]
