"""Starts Python in other processes, with this checkout on its path."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd, ranks=1):
    launcher = [] if ranks == 1 else [*_mpiexec(), "-n", str(ranks)]
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "NVIDIA_TF32_OVERRIDE": "0"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def _mpiexec():
    """The variable MPIEXEC may give another launcher, with its flags."""
    pytest.importorskip("mpi4py")
    if command := os.environ.get("MPIEXEC"):
        return shlex.split(command)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return [shutil.which("mpiexec", path=path) or pytest.skip("there is no mpiexec")]
