"""The CUDA toolchain: generated kernels through NVRTC, and convolutions and attention in cuDNN."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from gradir.extras import MissingExtraError
from gradir.ir import Node, Target
from gradir.ir.errors import DeviceError
from gradir.passes.cuda.ops import FixedPointScatterAdd
from gradir.passes.fusion.nests import Fused
from gradir.runtime.bridge import Entry, Launch, bridge_library
from gradir.runtime.cores import allowed_cores
from gradir.runtime.cuda import nvrtc
from gradir.runtime.cuda.cudnn_graphs import Problem, frontend
from gradir.runtime.cuda.cudnn_plans import choose_plan
from gradir.runtime.cuda.driver import Module, device
from gradir.runtime.cuda.fused import Rendered, fused_code
from gradir.runtime.cuda.grids import Grid, NodeCode, source_file
from gradir.runtime.cuda.scatter import scatter_code
from gradir.runtime.devices import cuda_problem
from gradir.runtime.loading import Settings

_FILE_CHARACTERS = 60_000
"""Starting NVRTC takes as long as compiling a small kernel, but files compile side by side."""


class CudaToolchain:
    def __init__(self, target: Target) -> None:
        self._target = target

    def problem(self) -> str | None:
        if cuda_problem(self._target):
            return None
        try:
            bridge_library()
            self.versions()
        except (DeviceError, MissingExtraError) as error:
            return f"{error.cause}; {error.hint}" if error.hint else error.cause
        except Exception as error:  # NVIDIA's bindings raise built-in errors of any kind
            return f"NVIDIA's libraries do not load: {error!r}"
        return None

    def versions(self) -> tuple[object, ...]:
        """Of the GPU and of all that drives it."""
        gpu, cudnn = device(self._target.index), frontend()
        libraries = nvrtc.version(), cudnn.__version__, cudnn.backend_version()
        return gpu.name, gpu.driver_version, *libraries

    def build(self, nodes: Sequence[Node], settings: Settings) -> Mapping[Node, Entry]:
        gpu, entries = device(self._target.index), {}
        code = generate(nodes)
        files = list(_in_files(grid for each in code.values() for grid in each.grids))
        with ThreadPoolExecutor(len(allowed_cores())) as pool:
            binaries = [
                pool.submit(nvrtc.compile_cached, source_file(f), gpu.architecture) for f in files
            ]
            for node in nodes:
                if node not in code:
                    plan = choose_plan(Problem.of(node), gpu, settings.cuda)
                    entries[node] = Entry(
                        node, launch=plan.launch, scratch_bytes=plan.scratch_bytes
                    )
        modules: dict[str, Module] = {}
        for file, binary in zip(files, binaries, strict=True):
            modules |= dict.fromkeys((grid.name for grid in file), Module(gpu, binary.result()))
        for node, each in code.items():
            launch = _in_turn(each.grids, modules)
            entries[node] = Entry(node, launch=launch, scratch_bytes=each.scratch_bytes)
        return entries


def generate(nodes: Iterable[Node]) -> dict[Node, NodeCode]:
    """The code of those nodes that run as generated kernels."""
    code: dict[Node, NodeCode] = {}
    known: dict[Hashable, Rendered] = {}
    for node in nodes:
        if isinstance(node.op, Fused):
            code[node] = fused_code(node, known)
        elif isinstance(node.op, FixedPointScatterAdd):
            code[node] = scatter_code(node)
    return code


def _in_files(grids: Iterable[Grid]) -> Iterator[list[Grid]]:
    file: list[Grid] = []
    for grid in {grid.name: grid for grid in grids}.values():
        file.append(grid)
        if sum(len(text) for member in file for text in member.helpers) > _FILE_CHARACTERS:
            yield file
            file = []
    if file:
        yield file


def _in_turn(grids: Sequence[Grid], modules: Mapping[str, Module]) -> Launch:
    kernels = [modules[grid.name].kernel(grid.name, grid.blocks, grid.threads) for grid in grids]

    def launch(addresses: Sequence[int], stream: int) -> None:
        for grid, kernel in zip(grids, kernels, strict=True):
            kernel(grid.arguments(addresses), stream)

    return launch
