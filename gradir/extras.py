"""Imports the packages that only an extra installs."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from gradir.ir.errors import GradirError

_PACKAGES = {
    "cuda": '"onnxruntime-gpu[cuda,cudnn]" "cuda-bindings~=13.0" "nvidia-cudnn-frontend~=1.18.0"',
    "data": "pillow tokenizers",
    "mpi": "mpi4py" if sys.platform == "win32" else "mpi4py mpich",
    "viz": "pygraphviz matplotlib",
}


class MissingExtraError(GradirError, ImportError):
    """A feature needs a package that is not installed."""


def require_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or say how to install the extra that `feature` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in (package, module)
        problem = "is not installed" if is_absent else f"does not load ({error})"
        raise MissingExtraError(
            f"{feature} needs {package}, which {problem}", hint=install_hint(extra)
        ) from None


def install_hint(extra: str) -> str:
    """Whoever installed a wheel or a git URL has no clone, so the packages are named too."""
    return f'run pip install {_PACKAGES[extra]} (or in a clone: pip install ".[{extra}]")'
