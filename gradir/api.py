"""The entry points that need several layers at once."""

from __future__ import annotations

from collections.abc import Mapping

from gradir import onnx
from gradir.files import PathLike
from gradir.finetune.batching import with_dynamic_batch
from gradir.ir import Graph
from gradir.ir.graph import require_graph
from gradir.onnx import conventions
from gradir.onnx.declarations import Declarations
from gradir.onnx.importer import undeclared
from gradir.onnx.loading import ModelFile
from gradir.passes import pipeline, reduce_memory, simplify
from gradir.passes.backends import backend_for
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.idle_options import warn_of_idle_forms
from gradir.passes.plan import Plan
from gradir.passes.report import Report
from gradir.passes.typical import with_typical_sizes
from gradir.runtime import CudaOptions, Session
from gradir.runtime.devices import choose_target, require_device
from gradir.runtime.loading import DEFAULT_SETTINGS, output_types
from gradir.runtime.planning import make_plan
from gradir.runtime.tuning import DeviceTimer

undeclared.infer_with(output_types)


def load(
    path: PathLike,
    *,
    batch_norm: str = "file",
    weight_rules: int = conventions.WEIGHT_RULES,
    dynamic_batch: bool = False,
) -> Graph:
    """The graph of an ONNX file. For a saved training step, the state file beside it is read too.

    `batch_norm` is "file", to keep each BatchNormalization node's mode; "training", to use the
    batch's statistics and update the stored ones; or "inference", to use the stored ones.
    `weight_rules` 1 or 2 chooses the parameters as an earlier release did, to resume its runs.
    `dynamic_batch` frees a batch size that the export fixed, and runs both models to check that.
    """
    file = ModelFile(path, weight_rules)
    graph = (with_dynamic_batch(file) if dynamic_batch else file).load(batch_norm=batch_norm)
    file.warn_of_idle_mode(batch_norm)
    return graph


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
    timer = DeviceTimer(backend_for(target), DEFAULT_SETTINGS) if tune else None
    options = pipeline.Options(
        backend=backend_for(target), atrous=atrous, forms=forms, timer=timer, report=report
    )
    warn_of_idle_forms(graph, atrous, forms, tune)
    return pipeline.optimize(pipeline.fix_sizes(graph, sizes), options)


def plan(
    graph: Graph,
    *,
    device: str = "auto",
    atrous: str = "auto",
    forms: str = "auto",
    sizes: Mapping[str, int] | None = None,
    kernels: str = "auto",
) -> Plan:
    """What a session would launch for `graph` on `device`, which this machine need not have.

    Nothing is compiled. The options are those of `compile`; a size that `sizes` leaves out is
    taken to be typical.
    """
    require_graph(graph, "planned")
    backend = backend_for(choose_target(device))
    options = pipeline.Options(backend=backend, atrous=atrous, forms=forms, kernels=kernels)
    warn_of_idle_forms(graph, atrous, forms)
    graph = pipeline.fix_sizes(graph, sizes)
    return make_plan(with_typical_sizes(graph), options)


def compile(
    graph: Graph,
    *,
    device: str = "auto",
    atrous: str = "auto",
    forms: str = "auto",
    sizes: Mapping[str, int] | None = None,
    kernels: str = "auto",
    tune: bool = False,
    report: Report | None = None,
    threads: int | None = None,
    cuda: CudaOptions | None = None,
) -> Session:
    """A session that optimises `graph` for the shapes that it is fed, and runs it.

    `device` is "auto", "cpu", "cuda" or "cuda:N". `kernels` is "generated", "portable" for
    onnxruntime's own, or "auto", which generates them where that works and is worth the time. The
    other options are those of `optimize`.
    """
    session = Session(
        graph,
        device=device,
        atrous=atrous,
        forms=forms,
        sizes=sizes,
        kernels=kernels,
        tune=tune,
        report=report,
        threads=threads,
        cuda=cuda,
    )
    warn_of_idle_forms(graph, atrous, forms, tune)
    return session


def save(graph: Graph, path: PathLike, *, device: str = "auto") -> None:
    """Write `graph` as ONNX, unoptimised. A training step's state goes into a file beside it.

    A memory mode that is still pending is carried out first. By default the file is for the device
    that the graph was optimised for, or else for this machine's.
    """
    save_with(None, graph, path, device)


def save_with(declarations: Declarations | None, graph: Graph, path: PathLike, device: str) -> None:
    """`save`, for a graph that was made from a file whose declarations it should keep."""
    require_graph(graph, "saved")
    graph = expand_for_onnx(graph)
    if graph.memory is not None:
        graph = reduce_memory(simplify(graph), graph.memory)
    target = (device == "auto" and graph.target) or choose_target(device)
    onnx.save(graph, path, target, declarations)
