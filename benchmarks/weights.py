"""The peak memory of each job, in copies of the model's weights. Linux only.

python -m benchmarks.weights
"""

from __future__ import annotations

import contextlib
import io
import math
import os
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gradir as gr
from benchmarks.harness import in_fresh_process, print_markdown, process_memory
from gradir.tools.commands import main as command

_LAYERS, _CLASSES, _BATCH = 10, 10, 8
_TRAIN = (
    "train model.onnx -o tuned.onnx --data data.npz --loss cross-entropy --optimizer adam "
    f"--lr 1e-4 --batch-size {_BATCH} --epochs 2 --checkpoint-every 2"
)


def write_files(folder: Path, megabytes: int, external: bool) -> int:
    """A stack of dense layers as another program would save it, and data. Returns its bytes."""
    rng, width = np.random.default_rng(0), math.isqrt(megabytes * 10**6 // 4 // _LAYERS)
    nodes, weights, last = [], [], "x"
    for layer, outputs in enumerate([width] * _LAYERS + [_CLASSES]):
        names = [f"layer_{layer}.{part}" for part in ("weight", "bias")]
        for name, shape in zip(names, [(outputs, width), (outputs,)], strict=True):
            value = rng.standard_normal(shape, np.float32) / np.float32(width**0.5)
            weights.append(numpy_helper.from_array(value, name))
        nodes.append(helper.make_node("Gemm", [last, *names], [last := f"z{layer}"], transB=1))
        if layer < _LAYERS:
            nodes.append(helper.make_node("Tanh", [last], [last := f"h{layer}"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])
        for name, size in [("x", width), (last, _CLASSES)]
    )
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="model.data")
    examples = rng.standard_normal((4 * _BATCH, width), np.float32)
    labels = examples[:, :_CLASSES].argmax(1)
    held_out = {"x_val": examples[:_BATCH], "labels_val": labels[:_BATCH]}
    np.savez(folder / "data.npz", x=examples, labels=labels, **held_out)
    return sum(4 * math.prod(weight.dims) for weight in weights)


def run_at_many_sizes() -> None:
    graph = gr.load("model.onnx")
    session = gr.compile(graph)
    for batch in range(1, 13):
        session.run({"x": np.ones((batch, int(graph.inputs["x"].shape[1])), np.float32)})


def commanded(line: str) -> Callable[[], None]:
    def run() -> None:
        if command(line.split()):
            raise RuntimeError(f"gradir {line} has failed")

    return run


JOBS: dict[str, Callable[[], object]] = {
    "gr.load": lambda: gr.load("model.onnx"),
    "inspect": commanded("inspect model.onnx"),
    "compile and run": run_at_many_sizes,
    "train --lora 8": commanded(f"{_TRAIN} --lora 8"),
    "train, head only": commanded(f"{_TRAIN} --trainable layer_{_LAYERS}.*"),
    "grad": commanded("grad model.onnx -o grad.onnx --wrt x"),
    "train": commanded(_TRAIN),
}


def added_peak(job: str, folder: Path) -> int:
    """Bytes above those of this process as it is now, with gradir imported."""
    os.chdir(folder)
    for earlier in folder.glob("tuned.*"):
        earlier.unlink()
    before = process_memory("VmRSS") or 0
    with contextlib.redirect_stdout(io.StringIO()):
        JOBS[job]()
    return (process_memory("VmHWM") or 0) - before


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--inline", action="store_true", help="keep the weights in the .onnx file")
    args = parser.parse_args()
    rows = [[job] for job in args.jobs]
    for megabytes in args.megabytes:
        with TemporaryDirectory() as name:
            size = in_fresh_process(write_files, Path(name), megabytes, not args.inline)
            for row in rows:
                row.append(f"{in_fresh_process(added_peak, row[0], Path(name)) / size:.2f}")
    print_markdown(["Job", *(f"{megabytes} MB" for megabytes in args.megabytes)], rows)


if __name__ == "__main__":
    main()
