"""train on .txt and .jsonl files."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradir.tools.datasets.lines import Fields, read_lines
from tests.support import decoders
from tests.support.commands import last_means
from tests.support.onnx_files import class_names, cross_entropy, run_file, weights_of
from tests.support.text_models import (
    WORDS,
    classifier_scores,
    next_token_loss,
    save_classifier,
    save_language_model,
    save_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
TRAIN = "train m.onnx -o t.onnx --kernels portable --optimizer sgd"
MEASURE = f"{TRAIN} --lr 1e-12"
LINES = ["a b c a", "é b", "c c a b é a b", "b a é"]
TEXT = "\n".join(LINES)
REVIEWS = [("a good b", "Yes"), ("bad", "no"), ("good", "Yes"), ("c c bad é", "no")]


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def loss_of(lines):
    pairs = [pair for line in lines for pair in pairwise(ids_of(line))]
    return pytest.approx(next_token_loss(pairs), rel=1e-3)


def write_objects(objects, path="d.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(each)}\n" for each in objects))


@pytest.fixture
def language_model(gradir):
    save_language_model()
    save_tokenizer()
    Path("d.txt").write_bytes(TEXT.encode())


@pytest.fixture
def classifier(gradir):
    save_classifier()
    save_tokenizer(special=True)
    write_objects({"text": text, "label": label} for text, label in REVIEWS)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        f"\n{TEXT}\n \t\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    ],
    ids=["plain", "windows", "utf-16", "joined"],
)
def test_each_line_is_an_example_however_it_is_saved(gradir, language_model, content):
    Path("d.txt").write_bytes(content)
    result = gradir(f"{MEASURE} --loss next-token --data d.txt")
    assert "4 sequences, of 16 tokens" in result.out and "warning" not in result.err
    assert last_means(result)["loss"] == loss_of(LINES)


@pytest.mark.parametrize(
    "shape, mask, flags",
    [
        ("N, T", True, "--max-length 3 --batch-size 3"),
        ("N, T", False, "--max-length 4 --accumulate 2 --ignore-label 0"),
        ("1, 5", True, "--batch-size 2"),
    ],
)
def test_every_token_of_a_long_line_is_predicted_once(gradir, language_model, shape, mask, flags):
    save_language_model(shape=shape, mask=mask)
    result = gradir(f"{MEASURE} --loss next-token --data d.txt --validation d.txt {flags}")
    means = last_means(result)
    assert "split, for having over" in result.err
    assert means["loss"] == loss_of(LINES) and means["validation_loss"] == loss_of(LINES)
    assert np.log(means["validation_perplexity"]) == loss_of(LINES)


def test_the_models_limit_is_the_default_length(gradir, language_model):
    Path("config.json").write_text('{"n_positions": 6}')
    line = f"{MEASURE} --loss next-token --data d.txt"
    assert "but the model takes 6 tokens" in gradir.refuses(f"{line} --max-length 7")
    assert "d.txt, line 3 is split, for having over 6" in gradir(line).err


def test_a_line_of_one_token_is_left_out_with_a_warning(gradir, language_model):
    write_objects([{"id": "7", "text": "a"}, {"text": "a b", "id": "8"}, {"text": ""}])
    result = gradir(f"{MEASURE} --loss next-token --data d.jsonl")
    assert "d.jsonl, line 1 and 1 more are left out" in result.err
    assert last_means(result)["loss"] == loss_of(["a b"])


def test_a_prompt_is_not_predicted(gradir, language_model):
    write_objects([{"prompt": "a b c", "completion": " é a"}, {"prompt": "b ", "completion": "b"}])
    result = gradir(f"{MEASURE} --loss next-token --data d.jsonl")
    assert last_means(result)["loss"] == loss_of(["c é a", "b b"])


def test_a_run_on_text_resumes_to_the_same_weights(gradir, language_model):
    line = f"{TRAIN} --lr 0.5 --loss next-token --data d.txt --batch-size 2"
    gradir(f"{line} --epochs 2 -o whole.onnx")
    gradir(line)
    gradir(f"{line} --epochs 2 --resume")
    np.testing.assert_equal(weights_of("t.onnx"), weights_of("whole.onnx"))


def test_a_decoder_with_a_cache_is_tuned_on_text_and_keeps_the_cache(gradir, language_model):
    onnx.save(decoders.written_out(), "m.onnx")
    line = (
        f"{TRAIN} --lr 0.05 --loss next-token --lora 2 --data d.txt --validation d.txt --epochs 3"
    )
    result, losses, cache = gradir(line), [], np.zeros((1, 2, 0, 16), np.float32)
    for ids in (np.array([ids_of(line)]) for line in LINES):
        feeds = {f"past_key_values.0.{part}": cache for part in ("key", "value")}
        feeds |= {"attention_mask": np.ones_like(ids), "position_ids": [range(ids.size)]}
        (logits,) = run_file("t.onnx", input_ids=ids, **feeds)["logits"]
        losses += [cross_entropy(logits[:-1], ids[0, 1:])] * (ids.size - 1)
    means = last_means(result)
    assert means["loss"] > means["validation_loss"] == pytest.approx(np.mean(losses), rel=1e-3)


def test_a_classifier_learns_named_classes_and_keeps_their_names(gradir, classifier):
    save_classifier(outputs=5)
    line = f"{TRAIN} --loss cross-entropy --data d.jsonl --optimizer adam --lr 0.05 --head 2"
    assert (
        last_means(gradir(f"{line} --epochs 20 --validation d.jsonl"))["validation_accuracy"] == 1
    )
    assert class_names("t.onnx") == ["Yes", "no"]
    ids = np.array([[2, 9, 3]])
    feeds = {"attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "position_ids": [[0, 1, 2]]}
    assert run_file("t.onnx", input_ids=ids, **feeds)["y"].argmax() == 1


def test_the_models_own_class_names_keep_their_places(gradir, classifier):
    Path("config.json").write_text('{"id2label": {"0": "NO", "1": "YES"}}')
    scores = np.array([classifier_scores([2, *ids_of(text), 3]) for text, _ in REVIEWS])
    loss = last_means(gradir(f"{MEASURE} --loss cross-entropy --data d.jsonl"))["loss"]
    assert loss == pytest.approx(cross_entropy(scores, np.array([1, 0, 1, 0])), rel=1e-3)
    assert class_names("t.onnx") == ["no", "Yes"]


def test_pairs_get_their_types_and_long_texts_are_cut_with_a_warning(gradir, classifier):
    pairs = [("a", "b c", 1.0), ("a b c", "é", 0), ("a", "a", -1)]
    write_objects({"q": q, "r": r, "stars": stars, "label": "other"} for q, r, stars in pairs)
    flags = "--text-field q r --label-field stars --max-length 6 --ignore-label -1"
    result = gradir(f"{MEASURE} --loss cross-entropy --data d.jsonl {flags}")
    scores = [
        classifier_scores([2, 4, 3, 5, 6, 3], [0, 0, 0, 1, 1, 1]),
        classifier_scores([2, 4, 5, 3, 7, 3], [0, 0, 0, 0, 1, 1]),
    ]
    expected = cross_entropy(np.array(scores), np.array([1, 0]))
    assert "d.jsonl, line 2 is cut short" in result.err
    assert last_means(result)["loss"] == pytest.approx(expected, rel=1e-3)


def test_labels_and_pairs_need_not_be_typed_alike_on_every_line(tmp_path):
    objects = [{"text": "a", "text_pair": None}, {"text": "b", "text_pair": "c"}]
    labels = ["caf\u00e9", " cafe\u0301 "]
    path = tmp_path / "d.jsonl"
    write_objects((x | {"label": y} for x, y in zip(objects, labels, strict=True)), path)
    lines = [line[1:] for line in read_lines(path, Fields(), need_labels=True)]
    assert lines == [(("a",), labels[0]), (("b", "c"), labels[0])]


def test_numbers_are_targets_for_mse(gradir, classifier):
    save_classifier(outputs=1)
    write_objects([{"review": "good", "label": 4.5}])
    expected = (classifier_scores([2, 8, 3], outputs=1)[0] - 4.5) ** 2
    loss = last_means(gradir(f"{MEASURE} --loss mse --data d.jsonl"))["loss"]
    assert loss == pytest.approx(expected, rel=1e-3)


GOOD = b'{"text": "a", "label": 0}\n\n'


@pytest.mark.parametrize(
    "content, message",
    [
        (b"\n \n", "d.jsonl holds no text"),
        (GOOD + b'{"text": "a", "lab', "d.jsonl, line 3 is not valid JSON"),
        (GOOD + b'{"text": "\xe9", "label": 0}', "line 3 is not valid UTF-8"),
        (GOOD + b"\0\0\0", "line 3 holds a NUL"),
        (b'[{"text": "a", "label": 0}]', "line 1 is not a JSON object"),
        (GOOD + b'{"text": null, "label": 0}', "line 3: 'text' must be a string, not null"),
        (GOOD + b'{"text": "\\ud83d", "label": 0}', "line 3: 'text' holds half of"),
        (GOOD + b'{"text": "a"}', "line 3 has no field 'label'"),
        (b'{"text": "a", "fold": 1}', "--label-field; the fields are 'text', 'fold'"),
        (b'{"title": "a", "body": "b", "label": 1}', "--text-field"),
        (GOOD + b'{"text": "a", "label": "1"}', 'line 3: the label "1" is of another kind than 0'),
        (GOOD + b'{"text": "a", "label": 2}', "line 3: the label 2 is outside the range"),
        (GOOD + b'{"text": "a", "label": 0.5}', "use --loss mse"),
        (GOOD + b'{"text": "a", "label": null}', "the label null is not"),
        (b'{"text": "a", "label": "x"}\n{"text": "a", "label": ""}', "line 2 has an empty label"),
        (b"".join(b'{"text": "a", "label": "%d"}\n' % i for i in range(3)), "give --head 3"),
        (
            b"".join(b'{"text": "a", "label": "%c"}\n' % c for c in b"xyY"),
            "spell 'Y' and 'y' alike",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(gradir, classifier, content, message):
    Path("d.jsonl").write_bytes(content)
    assert message in gradir.refuses(f"{MEASURE} --loss cross-entropy --data d.jsonl")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--loss next-token --data d.txt --tokenizer d.txt", "d.txt is not a tokenizer"),
        ("--loss next-token --data d.txt --image-size 8", "--image-size applies only to a folder"),
        ("--loss next-token --data d.txt --validation .", "of one kind"),
        ("--loss next-token --data e.txt", "No such file"),
        ("--loss next-token --data input_ids=d.txt", "by its path alone"),
        ("--loss cross-entropy --class-axis -1 --data d.txt", "use --loss next-token"),
    ],
)
def test_flags_that_do_not_fit_the_text_are_refused(gradir, language_model, flags, message):
    assert message in gradir.refuses(f"{MEASURE} {flags}")


def test_text_needs_a_tokenizer_and_the_train_command(gradir, language_model):
    Path("tokenizer.json").unlink()
    assert "--tokenizer" in gradir.refuses(f"{MEASURE} --loss next-token --data d.txt")
    assert "only train reads" in gradir.refuses("run m.onnx --data d.txt")
