"""The commands on decoders, whose caches nobody feeds."""

import numpy as np
import onnx
import pytest

from tests.support.checks import assert_all_close
from tests.support.decoders import DECODERS, decoder_feeds
from tests.support.onnx_models import run_in_onnxruntime

TOKENS, EMPTY = decoder_feeds(4, past=0)


@pytest.fixture(params=DECODERS, autouse=True)
def decoder(request, gradir):
    onnx.save(DECODERS[request.param](), "m.onnx")
    np.savez("data.npz", **TOKENS, labels=TOKENS["input_ids"])


@pytest.mark.parametrize("options", ["", "--batch-size 2"])
def test_run_takes_data_without_caches(gradir, options):
    gradir(f"run m.onnx --data data.npz -o out.npz {options}")
    assert_all_close(dict(np.load("out.npz")), run_in_onnxruntime("m.onnx", TOKENS | EMPTY))


def test_made_up_inputs_have_empty_caches(gradir):
    assert "f32[2, 2, 32, 16]" in gradir("run m.onnx").out
    assert "past_sequence_length=0" in gradir("inspect m.onnx --plan").out
    assert "are right" in gradir("check m.onnx --of logits").out


def test_train_writes_a_model_that_still_takes_caches(gradir):
    options = "--loss cross-entropy --of logits --class-axis -1 --optimizer sgd --lr 0.1"
    gradir(f"train m.onnx -o t.onnx --data data.npz {options} --epochs 3 --batch-size 3")

    def losses(path):
        logits = run_in_onnxruntime(path, TOKENS | EMPTY)["logits"]
        picked = np.take_along_axis(logits, TOKENS["input_ids"][..., None], -1)[..., 0]
        return np.log(np.exp(logits).sum(-1)) - picked

    assert losses("t.onnx").mean() < losses("m.onnx").mean() - 0.1
    tokens, caches = decoder_feeds(1, past=3)
    assert run_in_onnxruntime("t.onnx", tokens | caches)["present.0.key"].shape[2] == 4
