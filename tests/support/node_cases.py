"""Runs onnx's own node cases through load, save and onnxruntime, and checks their gradients.

`python -m tests.support.node_cases` prints the counts; further words select cases by name.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import gradir as gr
from gradir.onnx import Opaque
from tests.support.onnx_models import open_in_onnxruntime

RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
SIZES_AND_AXES = {
    *("shape", "axes", "axis", "starts", "ends", "steps", "split", "pads", "repeats", "depth", "K"),
    *("scales", "sizes", "roi", "size", "output_shape", "image_shape", "block_shape", "M", "cond"),
    *("dft_length", "frame_step", "frame_length", "ratio", "training_mode", "position", "count"),
}
"""The standard's names for the inputs that are made constant."""
ALL_INPUTS_ARE_SIZES = ("ConstantOfShape", "Range", "MelWeightMatrix")


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float

    @property
    def op_type(self):
        nodes = [node for node in self.model.graph.node if node.op_type != "Constant"]
        return (nodes or self.model.graph.node)[-1].op_type

    def matches(self, results):
        return len(results) == len(self.expected) and all(map(self._agree, results, self.expected))

    def _agree(self, actual, expected):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if actual.dtype.kind != "f":
            return np.array_equal(actual, expected)
        # Elements that cancel to nearly 0 keep the rounding of the terms that were summed.
        atol = max(self.atol, 1e-6 * np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return np.allclose(actual, expected, self.rtol, atol, equal_nan=True)


def candidates():
    """The cases that are not expanded or random, and have float32, integer and bool tensors."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [case for case in cases if _is_candidate(case)]


def prepare(case):
    """The case with its sizes and axes constant, or None if onnxruntime itself fails it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([np.asarray(x) for x in arrays] for arrays in case.data_sets[0])
    feeds = dict(zip([info.name for info in model.graph.input], inputs, strict=True))
    prepared = Case(case.name, model, feeds, outputs, case.rtol, case.atol)
    try:
        if not prepared.matches(open_in_onnxruntime(model).run(None, feeds)):
            return None
    except Exception:
        return None
    for name in _size_inputs(model) & feeds.keys():
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        model.graph.input.remove(next(info for info in model.graph.input if info.name == name))
    return prepared


def run(case, folder):
    """The outcome, which is "right", "opaque", "refused" or "wrong"; and the graph or the cause."""
    onnx.save(case.model, folder / "case.onnx")
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = gr.load(folder / "case.onnx")
    except gr.FileError as error:
        return "refused", error
    gr.save(graph, folder / "saved.onnx", device="cpu")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    if not case.matches(open_in_onnxruntime(folder / "saved.onnx").run(None, case.feeds)):
        return "wrong", graph
    return "opaque" if _has_opaque(graph) else "right", graph


def check_gradient(case, graph, folder):
    """Whether the saved gradient matches differences of the original model, in onnxruntime.

    The answer is "matches", "differs", or "none" if there is no gradient or it is zero.
    """
    rng = np.random.default_rng(0)
    floats = [name for name, x in case.feeds.items() if x.dtype.kind == "f" and x.size]
    ys = {name: y for name, y in graph.outputs.items() if y.type.is_float}
    feeds = case.feeds | {name: _jittered(case.feeds[name], rng) for name in floats}
    shapes = {name: y.shape for name, y in zip(graph.outputs, case.expected, strict=True)}
    weights = {name: rng.normal(size=shapes[name]) for name in ys}
    if not (floats and ys) or case.op_type == "DynamicQuantizeLinear":  # its range is held fixed
        return "none"
    total = sum(gr.sum(y.reshape(shapes[name]) * weights[name]) for name, y in ys.items())
    try:
        found = gr.gradients(total, [graph.inputs[name] for name in floats], unconnected="zero")
    except gr.GradientError:
        return "none"
    outputs = {f"d/{name}": dx for name, dx in zip(floats, found, strict=True)}
    gr.save(gr.Graph(outputs, inputs=graph.inputs.values()), folder / "grad.onnx", device="cpu")
    gradients = open_in_onnxruntime(folder / "grad.onnx").run(None, feeds)
    original = open_in_onnxruntime(case.model)

    def terms(name, value):
        results = original.run(list(ys), feeds | {name: np.asarray(value, "float32")})
        return np.concatenate(
            [(y * w).ravel() for y, w in zip(results, weights.values(), strict=True)]
        )

    verdicts = [
        _compare(name, feeds[name], dx, terms, rng)
        for name, dx in zip(floats, gradients, strict=True)
    ]
    return next((verdict for verdict in ("differs", "matches") if verdict in verdicts), "none")


def _jittered(x, rng):
    """The cases' data is full of ties, zeros and whole numbers, where functions have kinks."""
    return np.asarray(
        x * rng.uniform(0.9, 0.98, x.shape) + rng.uniform(0.01, 0.03, x.shape) * (x == 0), x.dtype
    )


def _compare(name, x, gradient, terms, rng):
    """In float32 no one step suits every function, so a match at any of several is enough."""
    if not np.isfinite(terms(name, x)).all():
        return "none"
    direction = rng.normal(size=x.shape) * np.isfinite(x)
    predicted = (gradient * direction).sum()
    scale = np.linalg.norm(gradient * direction)
    errors = []
    for step in 10 ** np.arange(0, -4.5, -0.5):
        change = (terms(name, x + step * direction) - terms(name, x - step * direction)).sum()
        errors.append(abs(change / (2 * step) - predicted))
    error = np.nan_to_num(errors, nan=np.inf).min()
    if scale < 1e-3:  # zero, or saturated so far that differences in float32 say little
        return "none" if error < 1e-4 else "differs"
    return "matches" if error <= 5e-3 * scale else "differs"


def _is_candidate(case):
    arrays = [x for side in case.data_sets[0] for x in side]
    is_plain = all(
        isinstance(x, np.ndarray | np.generic) and (x.dtype == "float32" or x.dtype.kind in "biu")
        for x in arrays
    )
    is_random = any(node.op_type.startswith(RANDOM_OPS) for node in case.model.graph.node)
    is_random |= "training_dropout" in case.name and "zero_ratio" not in case.name
    infos = [*case.model.graph.input, *case.model.graph.output]
    are_tensors = all(info.type.tensor_type.elem_type != TensorProto.UNDEFINED for info in infos)
    return is_plain and are_tensors and not is_random and "_expanded" not in case.name


def _size_inputs(model):
    opset = next((entry.version for entry in model.opset_import if not entry.domain), None)
    names = set()
    for node in [node for node in model.graph.node if not node.domain and node.op_type != "If"]:
        formal = onnx.defs.get_schema(node.op_type, opset).inputs
        for parameter, name in zip(formal, node.input, strict=False):
            if parameter.name in SIZES_AND_AXES or node.op_type in ALL_INPUTS_ARE_SIZES:
                names.add(name)
    return names


def _has_opaque(graph):
    return any(
        isinstance(node.op, Opaque) or any(map(_has_opaque, node.op.bodies)) for node in graph.nodes
    )


def main(words):
    counts, verdicts = Counter(), {}
    chosen = [case for case in candidates() if not words or any(w in case.name for w in words)]
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        for case in filter(None, map(prepare, chosen)):
            try:
                outcome, detail = run(case, Path(folder))
                verdict = "none"
                if outcome in ("right", "opaque"):
                    verdict = check_gradient(case, detail, Path(folder))
            except Exception as error:
                outcome, detail, verdict = "crashed", error, "none"
            counts[outcome] += 1
            verdicts.setdefault(case.op_type, Counter())[verdict] += 1
            if outcome not in ("right", "opaque") or verdict == "differs":
                cause = str(detail)[:300] if isinstance(detail, Exception) else ""
                print(f"{case.name}: {outcome}, gradient {verdict}. {cause}")
    total = counts.total()
    print(f"\nonnx {onnx.__version__}: {total} cases")
    for outcome in ("right", "opaque", "refused", "wrong", "crashed"):
        print(f"{outcome:>8} {counts[outcome]:5} {counts[outcome] / total:6.1%}")
    good = [op for op, seen in verdicts.items() if seen["matches"] and not seen["differs"]]
    print(f"\n{len(good)} op types have a non-zero gradient that matches in every case")
    print("differing:", *sorted(op for op, seen in verdicts.items() if seen["differs"]))
    print("without:", *sorted(op for op, seen in verdicts.items() if set(seen) == {"none"}))
    differing = any(seen["differs"] for seen in verdicts.values())
    return int(differing or counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
