"""The entry points that need several layers at once."""

from __future__ import annotations

from collections.abc import Mapping

from gradir import onnx
from gradir.files import PathLike
from gradir.ir import Graph
from gradir.ir.graph import require_graph
from gradir.onnx.declarations import Declarations
from gradir.passes import pipeline, reduce_memory, simplify
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.report import Report
from gradir.runtime import CudaOptions, Session
from gradir.runtime.devices import choose_target, require_device
from gradir.runtime.loading import DEFAULT_SETTINGS
from gradir.runtime.tuning import DeviceTimer


def optimize(
    graph: Graph,
    *,
    device: str = "auto",
    atrous: str = "auto",
    forms: str = "auto",
    sizes: Mapping[str, int] | None = None,
    tune: bool = False,
    report: Report | None = None,
) -> Graph:
    """The same function, rewritten to run fast on `device`, which this machine need not have.

    `atrous` is "auto", "space-to-batch" or "dilated". `forms` is "auto", or "direct" for ONNX's own
    convolutions. `sizes` fixes named sizes; the others stay dynamic, and are assumed to be typical.
    With `tune`, the forms are timed on the device, which must then be present. `report` is filled
    with what each pass did.
    """
    require_graph(graph, "optimised")
    target = require_device(device) if tune else choose_target(device)
    timer = DeviceTimer(target, DEFAULT_SETTINGS) if tune else None
    options = pipeline.Options(
        target=target, atrous=atrous, forms=forms, timer=timer, report=report
    )
    return pipeline.optimize(pipeline.fix_sizes(graph, sizes), options)


def compile(
    graph: Graph,
    *,
    device: str = "auto",
    atrous: str = "auto",
    forms: str = "auto",
    sizes: Mapping[str, int] | None = None,
    tune: bool = False,
    report: Report | None = None,
    threads: int | None = None,
    cuda: CudaOptions | None = None,
) -> Session:
    """A session that optimises `graph` for the shapes that it is fed, and runs it.

    `device` is "auto", "cpu", "cuda" or "cuda:N". The other options are those of `optimize`.
    """
    return Session(
        graph,
        device=device,
        atrous=atrous,
        forms=forms,
        sizes=sizes,
        tune=tune,
        report=report,
        threads=threads,
        cuda=cuda,
    )


def save(graph: Graph, path: PathLike, *, device: str = "auto") -> None:
    """Write `graph` as ONNX, unoptimised. A training step's state goes into a file beside it.

    A memory mode that is still pending is carried out first.
    """
    save_with(None, graph, path, device)


def save_with(declarations: Declarations | None, graph: Graph, path: PathLike, device: str) -> None:
    """`save`, for a graph that was made from a file whose declarations it should keep."""
    require_graph(graph, "saved")
    graph = expand_for_onnx(graph)
    if graph.memory is not None:
        graph = reduce_memory(simplify(graph), graph.memory)
    onnx.save(graph, path, choose_target(device), declarations)
