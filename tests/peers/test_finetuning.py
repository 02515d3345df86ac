"""Fine-tuning files from both of PyTorch's exporters, against PyTorch, PEFT and onnxruntime."""

import copy

import onnx
import pytest

import gradir as gr
from gradir.finetune import add_lora, replace_head, save_adapter, write_back
from tests.support.finetuning import assert_same, op_types, run, tuned, written_back

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:.*no longer fit")
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 24, "initializer_range": 0.3}


class Logits(torch.nn.Module):
    """The wrapper that people write around a model of transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask)).logits


class Sequences(torch.nn.Module):
    """PyTorch's own layers, which put the length first and merge the batch with the heads."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(6, 4, batch_first=True, bidirectional=True)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = torch.nn.GroupNorm(2, 4), torch.nn.Linear(32, 3)

    def forward(self, x):
        h = self.lstm(x)[0]
        return self.head(self.norm(self.attention(h, h, h)[0]).view(x.size(0), -1))


def images(count):
    return {"x": torch.randn(count, 3, 16, 16)}


def tokens(count):
    lengths = 6 - torch.arange(count)[:, None] % 4
    mask = (torch.arange(6) < lengths).long()
    return {"x": torch.randint(1, 50, (count, 6)) * mask, "mask": mask}


def build(kind):
    """A tiny model, and the function that makes its inputs."""
    torch.manual_seed(0)
    t, text = transformers, {"vocab_size": 50, "pad_token_id": 0, "use_cache": False}
    gpt2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "initializer_range": 0.3}
    match kind:
        case "sequences":
            return Sequences().eval(), lambda count: {"x": torch.randn(count, 4, 6)}
        case "resnet":
            config = t.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
            return Logits(t.ResNetForImageClassification(config)).eval(), images
        case "vit":
            config = t.ViTConfig(image_size=16, patch_size=8, **ENCODER)
            return Logits(t.ViTForImageClassification(config)).eval(), images
        case "swin":
            sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
            config = t.SwinConfig(depths=[2], num_heads=[2], initializer_range=0.3, **sizes)
            config._attn_implementation = "eager"  # the newer exporter fails on the default
            return Logits(t.SwinForImageClassification(config)).eval(), images
        case "bert":
            model = t.BertForSequenceClassification(t.BertConfig(**ENCODER, **text))
        case "gpt2":
            model = t.GPT2LMHeadModel(t.GPT2Config(**gpt2, **text))
        case "gpt2 classifier":
            model = t.GPT2ForSequenceClassification(t.GPT2Config(**gpt2, **text))
        case "llama":
            model = t.LlamaForCausalLM(t.LlamaConfig(num_key_value_heads=1, **ENCODER, **text))
    return Logits(model).eval(), tokens


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Exports each model once, with the default options and so for a batch of one."""
    paths = {}

    def export(kind, dynamo):
        module, inputs = build(kind)
        if (kind, dynamo) not in paths:
            path = paths[kind, dynamo] = tmp_path_factory.mktemp(f"{kind}{dynamo}") / "model.onnx"
            example = inputs(1)
            names = {"input_names": list(example), "output_names": ["y"]}
            torch.onnx.export(module, (*example.values(),), path, dynamo=dynamo, **names)
        return module.eval(), inputs, paths[kind, dynamo]

    return export


def in_torch(module, inputs):
    with torch.no_grad():
        return {"y": module(*inputs.values()).numpy()}


def arrays(inputs):
    return {name: value.numpy() for name, value in inputs.items()}


@both_exporters
@pytest.mark.parametrize(
    "kind", ["sequences", "resnet", "vit", "swin", "bert", "gpt2", "gpt2 classifier", "llama"]
)
def test_a_batch_of_one_is_freed(kind, dynamo, exported):
    module, make_inputs, path = exported(kind, dynamo)
    model, inputs = gr.load(path, dynamic_batch=True), make_inputs(5)
    assert_same(run(model, arrays(inputs)), in_torch(module, inputs))
    written_back(path, tuned(replace_head(model, 7)), arrays(inputs))


@both_exporters
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "vit"])
def test_peft_loads_the_adapter(kind, dynamo, exported, tmp_path):
    module, make_inputs, path = exported(kind, dynamo)
    model, inputs = gr.load(path), make_inputs(1)
    model = replace_head(model, 2) if kind in ("bert", "vit") else model
    adapted = tuned(add_lora(model, ["*projection"] if kind == "vit" else None, rank=3, alpha=5))
    save_adapter(adapted, tmp_path, root="model")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(module.model), tmp_path)
    assert loaded.peft_config["default"].fan_in_fan_out == (kind == "gpt2")
    assert_same(run(adapted, arrays(inputs)), in_torch(Logits(loaded).eval(), inputs))
    assert op_types(written_back(path, adapted, arrays(inputs))) == op_types(path)
    if kind in ("gpt2", "llama"):
        config = peft.LoraConfig(target_modules="all-linear")
        own = peft.get_peft_model(copy.deepcopy(module.model), config)
        assert set(own.targeted_module_names) == set(loaded.targeted_module_names)


@both_exporters
def test_an_adapter_over_a_folded_batch_norm_is_not_saved_for_peft(dynamo, exported, tmp_path):
    adapted = add_lora(gr.load(exported("resnet", dynamo)[2]))
    with pytest.raises(gr.GraphError, match=r"folded a batch norm|which PyTorch module"):
        save_adapter(adapted, tmp_path)


def test_onnxruntime_fuses_a_tuned_minilm_as_it_does_the_original(tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    original = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    write_back(original, tuned(add_lora(gr.load(original))), tmp_path / "tuned.onnx")
    before, after = (
        optimize_model(onnx.load(path), "bert", opt_level=0).get_fused_operator_statistics()
        for path in (original, tmp_path / "tuned.onnx")
    )
    assert before["Attention"] == 6
    assert after == before
