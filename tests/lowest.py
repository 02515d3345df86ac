"""Prints the requirements of `make test-lowest`: the oldest releases that pyproject.toml allows.

onnxruntime is the CPU-only wheel on every platform. The test tools are not held back.
"""

import tomllib
from pathlib import Path

EXTRAS = ("data", "viz", "mpi", "examples")
TOOLS = ("build", "playwright", "pytest", "pytest-xdist", "setuptools>=77")


def lowest_requirements(pyproject: Path) -> list[str]:
    project = tomllib.loads(pyproject.read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *(line for name in EXTRAS for line in extras[name])]
    pins = {
        line.split(";")[0].replace(">=", "==")
        for line in declared
        if not line.startswith(("gradir[", "onnxruntime-gpu"))
    }
    return [*sorted(pins), *TOOLS]


if __name__ == "__main__":
    print(*lowest_requirements(Path(__file__).parents[1] / "pyproject.toml"), sep="\n")
