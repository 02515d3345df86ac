"""Tiny configurations of well-known architectures, with example inputs."""

import torch
import transformers as hf
from torch import nn

LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
ENCODER = LAYERS | {"intermediate_size": 24}


class FirstOutput(nn.Module):
    """A transformers model with positional inputs and one output."""

    def __init__(self, model, *names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


class Repeated(nn.Module):
    """Layers that start as copies of one another, and a layer that is applied twice."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.wide = nn.Linear(8, 40)
        self.twice = nn.Linear(40, 40, bias=False)
        angles = torch.outer(torch.arange(9.0), 100 ** -torch.linspace(0, 1, 4))
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).view(1, 9, 8))

    def forward(self, x):
        x = self.wide(self.encoder(x + self.pe[:, : x.shape[1]]))
        return self.twice(self.twice(x).tanh())


class Detector(nn.Module):
    """A YOLO-style head, behind input normalisation and a fixed blur."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.head = nn.Conv2d(8, 3 * 4, 1)
        self.gain = nn.Parameter(torch.ones(1, 8, 1, 1))
        taps = torch.tensor([1.0, 2, 1])
        cells = torch.meshgrid(torch.arange(4.0), torch.arange(4.0), indexing="xy")
        anchors = torch.tensor([[10.0, 13], [16, 30], [33, 23]])
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.register_buffer("filt", (taps[:, None] * taps / 16).repeat(8, 1, 1, 1))
        self.register_buffer("grid", torch.stack(cells, -1) - 0.5)
        self.register_buffer("anchors", anchors.view(1, 3, 1, 1, 2))

    def forward(self, x):
        x = self.stem((x - self.mean) / self.std).relu() * self.gain
        x = nn.functional.conv2d(x, self.filt, stride=2, padding=1, groups=8)
        centre, size = (
            self.head(x).view(-1, 3, 4, 4, 4).permute(0, 1, 3, 4, 2).sigmoid().chunk(2, -1)
        )
        return torch.cat([(centre * 2 + self.grid) * 4, (size * 2) ** 2 * self.anchors], -1)


class Spectrogram(nn.Module):
    """A Fourier basis and triangular bands before a layer, and a learned temperature after it."""

    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(17.0), torch.arange(32.0)) * torch.pi / 16
        waves = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(32)
        distances = (torch.arange(17.0)[:, None] - torch.arange(1.0, 7) ** 1.5).abs()
        self.register_buffer("a", waves[:, None])
        self.register_buffer("b", (1 - distances / 2.3).relu())
        self.layer = nn.Linear(6, 5)
        self.logit_scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        real, imaginary = nn.functional.conv1d(x, self.a, stride=16).chunk(2, 1)
        return (
            self.layer((real**2 + imaginary**2).transpose(1, 2) @ self.b) * self.logit_scale.exp()
        )


def tokens():
    return torch.randint(3, 40, (2, 7))


def images(size=16):
    return torch.randn(2, 3, size, size)


def language_model(model):
    inputs = tokens(), torch.ones(2, 7, dtype=torch.int64)
    return FirstOutput(model, "input_ids", "attention_mask", use_cache=False), inputs


def gpt2():
    config = hf.GPT2Config(vocab_size=40, n_positions=12, **LAYERS)
    return language_model(hf.GPT2LMHeadModel(config))


def llama():
    config = hf.LlamaConfig(
        vocab_size=40, num_key_value_heads=1, tie_word_embeddings=True, **ENCODER
    )
    return language_model(hf.LlamaForCausalLM(config))


def bert():
    config = hf.BertConfig(vocab_size=40, max_position_embeddings=12, **ENCODER)
    model = FirstOutput(hf.BertForMaskedLM(config), "input_ids", "token_type_ids")
    return model, (tokens(), tokens() % 2)


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=5, **ENCODER)
    return FirstOutput(hf.ViTForImageClassification(config), "pixel_values"), (images(),)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = hf.WhisperConfig(
        vocab_size=40,
        num_mel_bins=6,
        d_model=16,
        max_source_positions=10,
        max_target_positions=12,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
    )
    model = hf.WhisperForConditionalGeneration(config)
    names = "input_features", "decoder_input_ids", "decoder_attention_mask"
    inputs = torch.randn(2, 6, 20), tokens(), torch.ones(2, 7, dtype=torch.int64)
    return FirstOutput(model, *names, use_cache=False), inputs


def t5():
    config = hf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    config._attn_implementation = "eager"  # the newer exporter fails on the default
    model = hf.T5ForConditionalGeneration(config)
    inputs = tokens(), tokens()
    return FirstOutput(model, "input_ids", "decoder_input_ids", use_cache=False), inputs


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=5
    )
    return FirstOutput(hf.ResNetForImageClassification(config), "pixel_values"), (images(),)


def norms():
    layers = [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 6, 3)]
    layers += [nn.InstanceNorm2d(6, affine=True), nn.PReLU(6), nn.Conv2d(6, 4, 3)]
    layers += [nn.InstanceNorm2d(4), nn.Tanh(), nn.BatchNorm2d(4), nn.LayerNorm(10)]
    return nn.Sequential(*layers, nn.LayerNorm((10, 10), elementwise_affine=False)), (images(),)


def detector():
    return Detector(), (images(),)


def spectrogram():
    return Spectrogram(), (torch.randn(2, 1, 96),)


def repeated():
    return Repeated(), (torch.randn(2, 5, 8),)


ARCHITECTURES = [gpt2, llama, bert, vit, whisper, t5, resnet]
ARCHITECTURES += [norms, detector, spectrogram, repeated]


def build(architecture, *, is_fresh):
    """The model and its inputs. Unless it is fresh, noise stands in for training."""
    torch.manual_seed(0)
    model, inputs = architecture()
    if not is_fresh:
        with torch.no_grad():
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval(), inputs


def export(model, inputs, path, *, dynamo):
    """With default options. The batch and the length of sequences are dynamic."""
    names = [f"x{index}" for index in range(len(inputs))]
    axes = [[0] if x.ndim > 2 else [0, 1] for x in inputs]
    options = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for x, dynamic in zip(inputs, axes, strict=True):
            shapes[x] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
        options = {"dynamic_shapes": shapes.dynamic_shapes(model, inputs)}
    options |= {"input_names": names, "output_names": ["y"]}
    torch.onnx.export(model, inputs, path, dynamo=dynamo, verbose=False, **options)
