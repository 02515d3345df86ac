"""Backends: for each kind of device, one value that says how graphs are compiled for it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradir.ir import CPU, CUDA, Graph, Rule, Target
from gradir.onnx.half import round_explicitly
from gradir.ops.attention import AttentionOp
from gradir.passes import cuda
from gradir.passes.atrous import fold_atrous, fuse_atrous, fuse_where_faster
from gradir.passes.cuda.atrous import TimedBlocking
from gradir.passes.cuda.attention import attend_in_cudnn
from gradir.passes.dequantization import dequantize_at_readers
from gradir.passes.expansion import expand_composites, expand_for_onnx
from gradir.passes.forms import choose_forms_by
from gradir.passes.fusion import fuse
from gradir.passes.fusion.rules import FusionRules
from gradir.passes.kernels import choose_cpu_kernels
from gradir.passes.kernels.pools import pool_by_masks
from gradir.passes.layout import choose_layouts
from gradir.passes.layout.unit_axes import drop_unit_batches
from gradir.passes.lowering.anchors import CPU_FUSION
from gradir.passes.lowering.bounds import check_indices
from gradir.passes.lowering.committing import commit_in_place
from gradir.passes.lowering.convolutions import lower_convolutions, store_transposed_operands
from gradir.passes.lowering.freezing import fold_frozen_state
from gradir.passes.lowering.pools import lower_pools
from gradir.passes.lowering.primitives import (
    lower_to_primitives,
    moments_around_first,
    moments_in_float64,
)
from gradir.passes.memory import apply_pending_mode
from gradir.passes.pipeline import Options, Pass, Pipeline, without_options
from gradir.passes.scheduling import schedule
from gradir.passes.simplification import simplify


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """A device, with its passes and what is known of onnxruntime's provider for it."""

    target: Target
    provider: str
    """onnxruntime's name for the execution provider."""
    is_host: bool
    """Whether the device's memory is the process's own."""
    has_cost_model: bool
    """Whether the time of a convolution's portable forms can be estimated, not only measured."""
    fixed_plans: int
    """How many sets of input shapes get a plan each, before sizes are left dynamic."""
    generates_for_any_size: bool
    """Whether a dynamic plan can have generated kernels."""
    portable_passes: Pipeline
    """To standard ONNX ops, for saved files and for sessions without generated kernels."""
    generated_passes: Pipeline
    """To fused kernels, for sessions."""


def backend_for(target: Target) -> Backend:
    return replace(_BACKENDS[target.kind], target=target)


def _simplify(graph: Graph) -> Graph:
    """How every backend's passes start."""
    return simplify(drop_unit_batches(graph))


def _choose_atrous_form(graph: Graph, options: Options) -> Graph:
    if options.atrous == "auto":
        return fuse_where_faster(graph, options.chooser)
    return fold_atrous(graph) if options.atrous == "dilated" else fuse_atrous(graph)


def _absorb_rates(graph: Graph, options: Options) -> Graph:
    """A generated kernel does space-to-batch in its addresses, so no data moves unless asked to."""
    return fuse_atrous(graph) if options.atrous == "space-to-batch" else fold_atrous(graph)


def _time_atrous_forms(graph: Graph, options: Options) -> Graph:
    if options.atrous == "auto":
        return fuse_where_faster(graph, TimedBlocking(options.timer))
    return _absorb_rates(graph, options)


def _fusion(
    batch_norm: Rule, rules: FusionRules, *, in_place: bool, **on_primitives: Pass
) -> Pipeline:
    """How every backend's generated passes end."""
    return {
        "checks": without_options(check_indices),
        "primitives": lambda graph, options: lower_to_primitives(graph, batch_norm),
        **on_primitives,
        "constants": without_options(fold_frozen_state),
        **({"commit": without_options(commit_in_place)} if in_place else {}),
        "dequantization": without_options(dequantize_at_readers),
        "schedule": without_options(schedule),
        "fusion": lambda graph, options: fuse(graph, rules),
    }


_SIMPLIFY: Pipeline = {"simplify": lambda graph, options: _simplify(expand_for_onnx(graph))}
_PORTABLE_FORMS: Pipeline = {
    "atrous": _choose_atrous_form,
    "forms": lambda graph, options: choose_forms_by(graph, options.chooser),
    "layout": without_options(choose_layouts),
}
_MEMORY: Pipeline = {  # late, as a budget must count the tensors that will exist
    "memory": without_options(apply_pending_mode),
    "dequantization": without_options(dequantize_at_readers),
    "schedule": without_options(schedule),
}

CPU_BACKEND = Backend(
    target=CPU,
    provider="CPUExecutionProvider",
    is_host=True,
    has_cost_model=True,
    fixed_plans=2,  # the batches, and a ragged last one
    generates_for_any_size=True,
    portable_passes={
        **_SIMPLIFY,
        "pools": without_options(pool_by_masks),
        **_PORTABLE_FORMS,
        "kernels": without_options(choose_cpu_kernels),
        **_MEMORY,
    },
    generated_passes={
        "simplify": lambda graph, options: _simplify(expand_composites(graph, AttentionOp)),
        "atrous": _absorb_rates,
        "forms": lower_convolutions,
        "pools": without_options(lower_pools),
        "layout": lambda graph, options: choose_layouts(simplify(graph)),
        "memory": without_options(apply_pending_mode),
        "rounding": lambda graph, options: round_explicitly(store_transposed_operands(graph)),
        **_fusion(moments_in_float64, CPU_FUSION, in_place=True),
    },
)
CUDA_BACKEND = Backend(
    target=CUDA,
    provider="CUDAExecutionProvider",
    is_host=False,
    has_cost_model=False,
    fixed_plans=8,  # only a fixed plan is replayed as a CUDA graph
    generates_for_any_size=False,
    portable_passes={**_SIMPLIFY, **_PORTABLE_FORMS, **_MEMORY},
    generated_passes={
        "simplify": without_options(_simplify),
        "attention": without_options(attend_in_cudnn),
        "atrous": _time_atrous_forms,
        "forms": without_options(cuda.lower_convolutions),
        "pools": without_options(lower_pools),
        "layout": lambda graph, options: choose_layouts(simplify(graph)),
        "memory": without_options(apply_pending_mode),
        **_fusion(
            moments_around_first,
            FusionRules(anchor=lambda node: None, packed_bytes=10 << 20, mixes_reductions=False),
            in_place=False,  # onnxruntime repeats a run to capture it
            products=without_options(cuda.lower_products_and_scatters),
        ),
    },
)
_BACKENDS = {backend.target.kind: backend for backend in (CPU_BACKEND, CUDA_BACKEND)}
