"""Times inference through four atrous layers beside onnxruntime's own dilated Conv."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import gradir as gr
from benchmarks import harness
from benchmarks.frameworks.in_gradir import Layers
from benchmarks.networks import atrous_stack
from benchmarks.workloads import Data
from gradir.onnx.conventions import IR_VERSION, OPSET
from gradir.passes.backends import backend_for
from gradir.runtime.devices import require_device
from gradir.runtime.loading import Settings, open_session

SHAPE, DEPTH, RATES = (8, 32, 32, 128), 4, (2, 4)


def dilated_model(kernels: Sequence[np.ndarray], rate: int) -> bytes:
    """Conv and Relu nodes as any exporter writes them: channels first, with constant weights."""
    nodes, weights = [], []
    for i, kernel in enumerate(kernels):
        weights.append(numpy_helper.from_array(kernel.transpose(3, 2, 0, 1), f"w{i}"))
        window = {"dilations": [rate] * 2, "pads": [rate] * 4}
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"y{i}"], **window))
        nodes.append(helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]))
    shape = [SHAPE[axis] for axis in (0, 3, 1, 2)]
    x, y = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, shape) for i in (0, DEPTH))
    graph = helper.make_graph(nodes, "dilated", [x], [y], weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets).SerializeToString()


def compare(rate: int, args: Namespace) -> list[object]:
    """Each side is fed its own layout, so neither pays for a transposition."""
    images = Data(SHAPE).sample(np.random.default_rng(0))
    graph = gr.Graph({"y": atrous_stack(Layers(), gr.input("x", SHAPE), DEPTH, SHAPE[-1], rate)})
    compile_with = partial(gr.compile, graph, device=args.device, threads=args.threads)
    model = dilated_model([graph.state[f"atrous_{i}/kernel"] for i in range(DEPTH)], rate)
    settings = Settings(threads=args.threads, cuda=gr.runtime.CudaOptions(graphs=False))
    theirs = open_session(model, backend_for(require_device(args.device)), settings)
    calls = {
        "ours": partial(compile_with().run, {"x": images}),
        "portable": partial(compile_with(kernels="portable").run, {"x": images}),
        "theirs": partial(theirs.run, None, {"x0": images.transpose(0, 3, 1, 2).copy()}),
    }
    expected = calls["theirs"]()[0].transpose(0, 2, 3, 1)
    tolerance = (1e-4 if args.device == "cpu" else 2e-2) * np.abs(expected).max()
    for name in ("ours", "portable"):
        np.testing.assert_allclose(calls[name]()["y"], expected, rtol=0, atol=tolerance)
    timers = {k: partial(harness.seconds_per_call, call, args.seconds) for k, call in calls.items()}
    mine, portable, other = harness.alternate(timers, args.rounds).values()
    title = f"{DEPTH} atrous layers, {'x'.join(map(str, SHAPE))}, rate {rate}"
    return [title, mine, portable, other, f"{other.median / mine.median:.2f}x"]


def report(args: Namespace) -> None:
    rows = [compare(rate, args) for rate in RATES]
    harness.print_markdown(["Inference", "gradir", "Portable", "Dilated Conv", "Speed-up"], rows)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    harness.add_timing_flags(parser)
    args = parser.parse_args()
    args.device = str(require_device(args.device))
    print(harness.describe_machine(args.device, args.threads), end="\n\n")
    report(args)


if __name__ == "__main__":
    main()
