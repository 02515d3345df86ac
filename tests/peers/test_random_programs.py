"""Random PyTorch programs, through both exporters, give PyTorch's values, gradients and training.

GRADIR_SEEDS=0:500 runs more of them. The exported files stay in pytest's cache. A case is skipped
where PyTorch cannot serve as the reference, and the reason says why.
"""

import hashlib
import inspect
import math
import os
from collections import Counter

import numpy as np
import onnx
import pytest
import torch

import gradir as gr
from tests.peers.torch_programs import Program
from tests.support.checks import assert_close
from tests.support.onnx_models import run_in_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(*map(int, os.environ.get("GRADIR_SEEDS", "0:24").split(":")))
TOLERANCE, LEARNING_RATE = 1e-3, 0.05
TRAINED = {"step 1", "step 2", "step 3", "change"}
AXES = {0: "n", 2: "h", 3: "w"}
EXPORTED_SIZES = {"n": 2, "h": 12, "w": 14}
OTHER_SIZES = {"n": [1, 3, 4], "h": [9, 10, 11, 13, 15, 16], "w": [9, 10, 11, 13, 15, 16]}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def images(program, sizes, rng):
    return rng.normal(size=(sizes["n"], program.channels, sizes["h"], sizes["w"])).astype("float32")


def export(seed, dynamo, folder):
    """The program's file, which is empty if the exporter refused it."""
    program = Program(seed)
    sources = [torch.__version__, str(program), *(inspect.getsource(s.define) for s in program)]
    digest = hashlib.sha256("".join(sources).encode()).hexdigest()[:12]
    path = folder / f"{seed}_{'dynamo' if dynamo else 'script'}_{digest}.onnx"
    if not path.exists():
        example = torch.from_numpy(images(program, EXPORTED_SIZES, np.random.default_rng(seed)))
        axes = {axis: name for axis, name in AXES.items() if name in program.dynamic}
        options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
        names = {"input_names": ["x"], "output_names": ["y"]}
        try:
            torch.onnx.export(program, (example,), path, dynamo=dynamo, **names, **options)
        except RuntimeError:
            path.write_bytes(b"")
    return path


def in_torch(seed, dtype, probe, batches):
    """The values and gradients at `probe`, and then the result before each step and after all."""
    program = Program(seed).to(dtype)

    def result_and_loss(x):
        y = program(x)
        target = torch.arange(y.numel(), dtype=dtype).sin().reshape(y.shape)
        return y.detach().numpy(), ((y - target) ** 2).mean()

    x = torch.tensor(probe, dtype=dtype, requires_grad=True)
    y, loss = result_and_loss(x)
    loss.backward()
    tensors = {"x": x, **dict(program.named_parameters())}
    used = {name: tensor for name, tensor in tensors.items() if tensor.grad is not None}
    found = {"y": y} | {f"d {name}": t.grad.numpy().copy() for name, t in used.items()}
    optimizer = torch.optim.SGD(program.parameters(), LEARNING_RATE, momentum=0.9)
    for number, batch in enumerate(batches):
        optimizer.zero_grad()
        found[f"step {number}"], loss = result_and_loss(torch.tensor(batch, dtype=dtype))
        loss.backward()
        optimizer.step()
    return with_change(found)


def in_gradir(path, kernels, probe, batches):
    graph = gr.load(path)
    y = graph.outputs["y"]
    loss = gr.mean((y - gr.sin(gr.arange(y.size).astype("float32")).reshape(y.shape)) ** 2)
    tensors = {"x": graph.inputs["x"], **graph.parameters}
    gradients = zip(tensors, gr.gradients(loss, tensors.values()), strict=True)
    probed = gr.Graph({"y": y} | {f"d {name}": gradient for name, gradient in gradients})
    options = {"device": "cpu", "threads": 1, "kernels": kernels}
    found = dict(gr.compile(probed, **options).run({"x": probe}))
    optimizer = gr.optim.SGD(LEARNING_RATE, momentum=0.9)
    session = gr.compile(gr.training_step(gr.Graph({"y": y, "loss": loss}), optimizer), **options)
    found |= {f"step {n}": session.run({"x": batch})["y"] for n, batch in enumerate(batches)}
    return with_change(found)


def with_change(found):
    """The last batch is the first again, so the difference is the work of three steps."""
    return found | {"change": found["step 3"] - found["step 0"]}


def errors(found, expected):
    """By name, relative to the largest magnitude, or to a hundredth of a related one.

    Exporters rename the weights that they transpose. Those are checked by training alone.
    """
    largest = {name: np.abs(value).max() for name, value in expected.items()}
    weights = max(size for name, size in largest.items() if name.startswith("d "))
    floors = {"change": largest["step 0"]} | {k: weights for k in largest if k.startswith("d ")}
    return {
        name: np.abs(found[name] - value).max() / max(largest[name], floors.get(name, 0) / 100)
        if found[name].shape == value.shape
        else np.inf
        for name, value in expected.items()
        if name in found
    }


def has_every_weight(path, program):
    stored = Counter(math.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)
    return Counter(weight.numel() for weight in program.parameters()) <= stored


def skip_if_unfaithful(path, cases):
    """Where the exporter is wrong, onnxruntime's values are all that gradir is held to."""
    for x, y in cases:
        try:
            (found,) = run_in_onnxruntime(str(path), {"x": x}).values()
        except Exception:
            pytest.skip("onnxruntime cannot run the file at other sizes")
        limit = np.abs(y).max() * TOLERANCE / 10
        if found.shape != y.shape or not np.abs(found - y).max() < limit:
            if np.isfinite(found).all():  # or else a written-out function overflowed there
                session = gr.compile(gr.load(path), device="cpu", threads=1)
                assert_close(session.run({"x": x})["y"], found, TOLERANCE)
            pytest.skip("the file does not compute the program at other sizes")


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("seed", SEEDS)
def test_values_gradients_and_training_match(seed, dynamo, cache):
    program, rng = Program(seed), np.random.default_rng(seed)
    sizes = [
        EXPORTED_SIZES | {n: rng.choice(OTHER_SIZES[n]) for n in program.dynamic} for _ in "ab"
    ]
    probe, batches = images(program, sizes[0], rng), [images(program, sizes[1], rng) for _ in "abc"]
    batches.append(batches[0])
    try:
        expected = in_torch(seed, torch.float64, probe, batches)
    except RuntimeError:
        pytest.skip("the program does not run at these sizes")
    rounding = errors(in_torch(seed, torch.float32, probe, batches), expected)
    if not all(error < TOLERANCE / 10 for error in rounding.values()):
        pytest.skip("PyTorch's own float32 is too far from its float64")
    path = export(seed, dynamo, cache.mkdir("torch_programs"))
    if not path.stat().st_size:
        pytest.skip("the exporter refuses the program")

    kernels = "generated" if seed % 8 == dynamo else "portable"
    try:
        found = errors(in_gradir(path, kernels, probe, batches), expected)
        wrong = {name: f"{error:.2g}" for name, error in found.items() if not error < TOLERANCE}
        if wrong and wrong.keys() <= TRAINED and not has_every_weight(path, program):
            pytest.skip("the exporter folded a weight into a table, which trains differently")
        assert not wrong, f"{program} with {kernels} kernels"
    except (AssertionError, gr.GradirError):
        skip_if_unfaithful(path, [(probe, expected["y"]), (batches[0], expected["step 0"])])
        raise
