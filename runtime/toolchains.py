"""Toolchains: what turns the kernels of a backend's plans into code that the bridge can call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from gradir.ir import Node, Target
from gradir.passes.backends import Backend
from gradir.runtime.bridge import Entry
from gradir.runtime.cpu.toolchain import CpuToolchain
from gradir.runtime.cuda.toolchain import CudaToolchain
from gradir.runtime.loading import Settings


class Toolchain(Protocol):
    def problem(self) -> str | None:
        """Why kernels cannot be generated on this machine, or None.

        A device that is absent is no problem: planning does not need one.
        """

    def build(self, nodes: Sequence[Node], settings: Settings) -> Mapping[Node, Entry]:
        """The code of each node, whose op is a `Kernel`. Raises a `ToolchainError` if it fails."""


_TOOLCHAINS: Mapping[str, Callable[[Target], Toolchain]] = {
    "cpu": CpuToolchain,
    "cuda": CudaToolchain,
}


def toolchain_for(backend: Backend) -> Toolchain:
    return _TOOLCHAINS[backend.target.kind](backend.target)
