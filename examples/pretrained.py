"""Downloads a pretrained model from Hugging Face, and exports it with PyTorch's default options.

    python examples/pretrained.py resnet-18    # writes out/resnet-18/model.onnx

It needs torch, transformers and onnxscript, which fine-tuning the result does not.
"""

from __future__ import annotations

import shutil
from argparse import ArgumentParser
from pathlib import Path

REPOSITORIES = {
    "resnet-18": "microsoft/resnet-18",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}
DIGIT_SIDE = 64  # the network takes any size, and 224 would only blur digits of 28 pixels


def prepare(name: str, folder: Path) -> Path:
    """The model's file, in 4 bits for smollm2. What `folder` holds already is not made again."""
    model = folder / name / "model.onnx"
    if not model.exists():
        model.parent.mkdir(parents=True, exist_ok=True)
        export = _export_classifier if name == "resnet-18" else _export_language_model
        export(REPOSITORIES[name], model)
    if name != "smollm2":
        return model
    if not (quantized := model.with_name("model_q4.onnx")).exists():
        _quantize(model, quantized)
    return quantized


def _export_classifier(repository: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    _download(repository, ["config.json", "preprocessor_config.json"], path.parent)
    model = AutoModelForImageClassification.from_pretrained(repository).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, DIGIT_SIDE, DIGIT_SIDE),), path)


def _export_language_model(repository: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    _download(repository, ["config.json", "tokenizer.json"], path.parent)
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, use_cache=False)
    inputs = {
        name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")
    }
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    torch.onnx.export(
        model.eval(), (), path, kwargs=inputs, dynamic_shapes=axes, output_names=["logits"]
    )


def _download(repository: str, names: list[str], folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in names:
        shutil.copyfile(hf_hub_download(repository, name), folder / name)


def _quantize(source: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source))
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=REPOSITORIES)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    args = parser.parse_args()
    print(f"wrote {prepare(args.name, args.folder)}")
