"""Numba's cache: where it is kept, and that the pause to fill it is explained and is not repeated."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import logging
import os

import numba
from streamgmm.mixture.compiling import compiled

def double(x):
    return 2 * x

logging.basicConfig(level=logging.INFO)
double.__module__ = "streamgmm.mixture.compiling"
double = compiled(double)
assert (double(1), double(0.5)) == (2, 1)
assert numba.config.CACHE_DIR == os.environ["NUMBA_CACHE_DIR"], "other code's cache was moved"
"""


@pytest.fixture
def run(tmp_path):
    """Run the program from the folder `package`, with `user` as the user's cache, and return its log."""
    (tmp_path / "package").mkdir()
    (program := tmp_path / "package/program.py").write_text(PROGRAM)

    def run(chosen=""):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "user"), "NUMBA_CACHE_DIR": str(chosen)}
        return subprocess.run([sys.executable, program], env=env, capture_output=True, check=True).stderr

    return run


def folders_with_a_cache(root):
    return {path.relative_to(root).parts[0] for path in root.rglob("*.nbi")}


def test_only_the_first_run_says_that_it_compiles_and_it_leaves_nothing_in_the_package(run, tmp_path):
    assert [run().count(b"compiling for this processor") for _ in range(2)] == [1, 0]
    assert folders_with_a_cache(tmp_path) == {"user"}


def test_the_cache_goes_to_the_folder_that_was_chosen(run, tmp_path):
    run(chosen=tmp_path / "chosen")
    assert folders_with_a_cache(tmp_path) == {"chosen"}


def test_the_package_holds_the_cache_if_the_users_folder_cannot_be_made(run, tmp_path):
    (tmp_path / "user").touch()
    run()
    assert folders_with_a_cache(tmp_path) == {"package"}
