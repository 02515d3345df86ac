"""Seeded random PyTorch programs: a few steps in a row, on images whose batch and sides vary.

A step keeps the channels and may change the other sizes. It is a function that makes its choices
and its weights on a `Step`, and returns what to do to `x`.
"""

import math
import random

import torch
from torch import nn
from torch.nn import functional as fn

STEPS = []


def step(define):
    STEPS.append(define)
    return define


class Step(nn.Module):
    def __init__(self, define, rng, channels):
        super().__init__()
        self.define, self.rng, self.c, self.choices = define, rng, channels, []
        self.apply_to = define(self)

    def pick(self, *options):
        self.choices.append(self.rng.randrange(len(options)))
        return options[self.choices[-1]]

    def forward(self, x):
        return self.apply_to(x)


class Program(nn.Sequential):
    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        channels = rng.choice([4, 6])
        steps = rng.sample(STEPS, rng.randint(2, 4))
        steps.insert(rng.randrange(len(steps)), rng.choice([convolution, linear]))
        super().__init__(*(Step(define, rng, channels) for define in steps))
        self.channels, self.dynamic = channels, rng.choice(["h", "w", "nh", "nw", "hw", "nhw"])
        with torch.no_grad():  # equal weights would be merged, and would hide swapped operands
            for name, value in self.state_dict().items():
                if value.is_floating_point():
                    value += (
                        torch.rand_like(value) if "var" in name else torch.randn_like(value) / 5
                    )
        self.eval()

    def __str__(self):
        steps = ", ".join(f"{part.define.__name__}{part.choices}" for part in self)
        return f"{steps}, with dynamic {self.dynamic}"


def channels_last(function):
    return lambda x: function(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def as_tokens(function):
    return lambda x: function(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def ramp(x, axis):
    return torch.arange(x.shape[axis], dtype=x.dtype)


def affine(s, shape):
    s.weight, s.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))


# Layers


@step
def convolution(s):
    size, stride, rate = s.pick(1, 2, 3, (1, 3)), s.pick(1, 1, 2), s.pick(1, 1, 2)
    mode = s.pick("zeros", "zeros", "zeros", "reflect", "replicate", "circular")
    padding = s.pick(1, 2, "same" if stride == 1 else (1, 2))
    s.layer = nn.Conv2d(s.c, s.c, size, stride, padding, rate, s.pick(1, 2, s.c), True, mode)
    return s.layer


@step
def transposed_convolution(s):
    size, stride = s.pick((2, 2), (3, 2), (4, 2), (3, 1))
    extra = s.pick(0, stride - 1)
    s.layer = nn.ConvTranspose2d(s.c, s.c, size, stride, s.pick(0, 1), extra, s.pick(1, 2))
    return s.layer


@step
def causal_convolution(s):
    rate = s.pick(1, 2, 3)
    s.layer = nn.Conv1d(s.c, s.c, 3, dilation=rate)
    return lambda x: s.layer(fn.pad(x.flatten(2), (2 * rate, 0))).view(x.shape)


@step
def linear(s):
    s.layer = nn.Linear(s.c, s.c, bias=s.pick(True, False))
    return s.pick(channels_last, as_tokens)(s.layer)


@step
def gate(s):
    s.layer = nn.Linear(s.c, 2 * s.c)
    return channels_last(
        s.pick(
            lambda x: fn.glu(s.layer(x)),
            lambda x: math.prod(s.layer(x).tanh().chunk(2, -1)),
            lambda x: x * s.layer(x.mean((1, 2), keepdim=True))[..., ::2].sigmoid(),
        )
    )


@step
def attention(s):
    s.layer, form = nn.Linear(s.c, 3 * s.c), s.pick("whole", "causal", "masked", "written out")

    def attend(x):
        n, h, w, c = x.shape
        q, k, v = s.layer(x).reshape(n * h, w, 3, 2, c // 2).permute(2, 0, 3, 1, 4).unbind(0)
        near = (ramp(x, 2)[:, None] - ramp(x, 2)).abs() < 3
        if form == "masked":
            y = (q @ k.transpose(-1, -2) / 2).masked_fill(~near, -math.inf).softmax(-1) @ v
        elif form == "written out":
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
            powers = (scores - scores.amax(-1, keepdim=True)).exp()
            y = powers / powers.sum(-1, keepdim=True) @ v
        else:
            y = fn.scaled_dot_product_attention(q, k, v, is_causal=form == "causal")
        return x + y.transpose(1, 2).reshape(n, h, w, c)

    return channels_last(attend)


@step
def positions(s):
    s.table = nn.Embedding(5, s.c)
    return channels_last(
        s.pick(
            lambda x: x + s.table(torch.arange(x.shape[2]) % 5),
            lambda x: x * s.table((torch.arange(x.shape[1]) - 2).clamp(0, 4))[:, None],
            lambda x: x + torch.linspace(-1, 1, x.shape[2], dtype=x.dtype)[:, None],
            lambda x: x + (ramp(x, 2)[:, None] * (ramp(x, 3) * -0.5).exp()).sin(),
        )
    )


# Functions of elements and of rows


@step
def activation(s):
    return s.pick(
        *[fn.relu, fn.relu6, fn.elu, fn.selu, fn.celu, fn.gelu, fn.silu, fn.mish, fn.softplus],
        *[fn.hardswish, fn.hardsigmoid, fn.hardtanh, fn.leaky_relu, fn.softsign, fn.tanhshrink],
        *[fn.softshrink, nn.GELU("tanh"), nn.Softplus(2), torch.erf, torch.atan, torch.cos],
    )


@step
def arithmetic(s):
    s.weight = nn.Parameter(torch.full((s.c, 1, 1), 0.5))
    function = s.pick(
        lambda x: torch.where(x > 0.1, x * x, -x),
        lambda x: (x.abs() + 1) ** 1.5,
        lambda x: (x * x + 1) ** x.sigmoid(),
        lambda x: 2 ** x.tanh(),
        lambda x: torch.maximum(x, x.flip(1) * 0.5 + 0.1),
        lambda x: x.clamp(-0.7, 0.9),
        lambda x: (x * x).log1p() + x.tanh().expm1(),
        lambda x: x * (x * x + 1).rsqrt(),
        lambda x: torch.lerp(x, x.sin(), x.sigmoid()),
        lambda x: torch.atan2(x, x * x + 1),
        lambda x: x * (x * x).detach().tanh().round() + x,
        lambda x: (x + 0.01) % 1.5,
    )
    return lambda x: function(x * s.weight)


@step
def written_out_softmax(s):
    axis, spread = s.pick(1, -1, -2), s.pick(1, 1, 8)

    def shifted(x):
        return x - x.amax(axis, keepdim=True)

    def normalised(x):
        return x / x.sum(axis, keepdim=True)

    function = s.pick(
        lambda x: normalised(shifted(x).exp()),
        lambda x: normalised(x.tanh().exp()),
        lambda x: x.softmax(axis).log(),
        lambda x: x - x.logsumexp(axis, keepdim=True),
        lambda x: shifted(x) - shifted(x).exp().sum(axis, keepdim=True).log(),
        lambda x: x.log_softmax(axis),
        lambda x: fn.softmin(x, axis),
    )
    return lambda x: function(x * spread) / spread + x / 2


@step
def written_out_sigmoid(s):
    spread = s.pick(1, 12)
    function = s.pick(
        fn.logsigmoid,
        lambda x: x.sigmoid().log(),
        lambda x: (1 + x.exp()).log(),
        lambda x: x.exp().log1p(),
        lambda x: 1 / (1 + (-x).exp()),
        lambda x: torch.logaddexp(x, x.flip(1) / 2),
        lambda x: x.clamp(min=0) + (-x.abs()).exp().log1p(),
        lambda x: fn.binary_cross_entropy_with_logits(x, x.flip(1).sigmoid(), reduction="none"),
    )
    return lambda x: function((x + 0.1).tanh() * (2 * spread)) / spread


@step
def norm(s):
    s.layer = s.pick(
        lambda: nn.BatchNorm2d(s.c),
        lambda: nn.GroupNorm(2, s.c),
        lambda: nn.GroupNorm(1, s.c),
        lambda: nn.InstanceNorm2d(s.c, affine=True),
        lambda: nn.LocalResponseNorm(3, 0.5),
        lambda: nn.PReLU(s.c),
    )()
    return lambda x: s.layer(x.tanh())  # or a batch norm would be folded into the layer before


@step
def token_norm(s):
    s.layer = s.pick(nn.LayerNorm, nn.RMSNorm)(s.c, eps=1e-2)
    return s.pick(channels_last, as_tokens)(s.layer)


@step
def written_out_norm(s):
    affine(s, (s.c, 1, 1))
    axes = s.pick(1, -1, (2, 3), (1, 2, 3))

    def mean(x):
        return x.mean(axes, keepdim=True)

    def layer_norm(x):
        centered = x - mean(x)
        return centered / (mean(centered.pow(2)) + 1e-2).sqrt()

    function = s.pick(
        layer_norm,
        lambda x: (x - mean(x)) * (x.var(axes, unbiased=False, keepdim=True) + 1e-2).rsqrt(),
        lambda x: (x - mean(x)) / (x.var(axes, keepdim=True) + 1e-2).sqrt(),
        lambda x: (x - mean(x)) / (x.std(axes, keepdim=True) + 0.1),
        lambda x: x * (mean(x * x) + 1e-2).rsqrt(),
        lambda x: x / (x.norm(dim=axes, keepdim=True) + 0.1),
        lambda x: fn.normalize(x + 0.3, dim=1),
    )
    return lambda x: function(x) * s.weight + s.bias


@step
def statistic(s):
    axis = s.pick(0, 1, 2, -1)
    function = s.pick(
        lambda x: x.amax(axis, keepdim=True),
        lambda x: x.min(axis, keepdim=True).values,
        lambda x: x.sum(axis).unsqueeze(axis) / x.shape[axis],
        lambda x: x.cumsum(axis) / 4,
        lambda x: (x.tanh() / 4 + 1).prod(axis, keepdim=True),
        lambda x: x.sort(axis).values,
        lambda x: x.topk(2, 1).values.mean(1, keepdim=True),
        lambda x: x.gather(axis, x.argmax(axis, keepdim=True)),
        lambda x: fn.cosine_similarity(x + 0.2, x.flip(2) + 0.3, 1)[:, None],
    )
    return lambda x: x + function(x) / 2


# Pools and resizing


@step
def pool(s):
    (size, stride, pad), ceil = s.pick((2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 1, 0)), s.pick(0, 1)
    return s.pick(
        nn.MaxPool2d(size, stride, pad, ceil_mode=bool(ceil)),
        nn.MaxPool2d(size, stride, pad, dilation=2),
        nn.AvgPool2d(size, stride, pad, ceil_mode=bool(ceil)),
        nn.AvgPool2d(size, stride, pad, ceil_mode=bool(ceil), count_include_pad=False),
        lambda x: x * fn.adaptive_avg_pool2d(x, 1).sigmoid(),
        lambda x: fn.lp_pool2d(x.sigmoid(), 2, size, stride),
    )


@step
def resize_by_scale(s):
    mode, scale = s.pick("nearest", "bilinear", "bicubic"), s.pick(2, 0.5, 1.5, 1.3, 0.7, (1, 2))
    corners = None if mode == "nearest" else s.pick(False, True)
    again = s.pick(None, True)
    return lambda x: fn.interpolate(x, None, scale, mode, corners, again)


@step
def resize_to_size(s):
    mode = s.pick("nearest", "nearest-exact", "bilinear", "bilinear", "bicubic")
    corners = None if "nearest" in mode else s.pick(False, True)
    size = s.pick(
        lambda h, w: (9, 11),
        lambda h, w: (w, h),
        lambda h, w: (2 * h - 1, w + 3),
        lambda h, w: (h // 2 + 3, (2 * w + 2) // 3),
    )
    return lambda x: fn.interpolate(x, size(*x.shape[2:]), None, mode, corners)


@step
def warp(s):
    mode, corners = s.pick("zeros", "border", "reflection"), s.pick(False, True)

    def sample(x):
        rows, columns = ((ramp(x, axis) * 0.37 + 0.2).sin() * 1.1 for axis in (2, 3))
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1)
        grid = grid.expand(x.shape[0], -1, -1, -1)
        return fn.grid_sample(x, grid, padding_mode=mode, align_corners=corners)

    return sample


# Indexing and arithmetic on sizes


@step
def roll(s):
    axis = s.pick(0, 1, 2, 3)
    shift = s.pick(lambda n: 1, lambda n: -2, lambda n: 3, lambda n: n // 2, lambda n: -n // 3)
    return lambda x: x + x.roll(shift(x.shape[axis]), axis) / 2


@step
def crop(s):
    bounds = s.pick(
        lambda n: (1, None, 1),
        lambda n: (None, -1, 1),
        lambda n: (-6, None, 1),
        lambda n: (-50, 50, 2),
        lambda n: (n // 4, -(n // 4), 1),
        lambda n: (None, -n // 4, 1),
        lambda n: (n % 3, n - n % 2, 1),
        lambda n: ((n - 5) // 2, (n + 5) // 2, 1),
        lambda n: (1 - n, 9, 1),
    )
    return s.pick(
        lambda x: x[:, :, slice(*bounds(x.shape[2]))],
        lambda x: x[..., slice(*bounds(x.shape[3]))],
    )


@step
def pad(s):
    mode = s.pick("constant", "constant", "reflect", "replicate", "circular")
    amounts = s.pick(
        lambda h, w: (1, 2, 0, 1),
        lambda h, w: (2, -1, -1, 1),
        lambda h, w: (0, -w % 4, 0, -h % 4),
        lambda h, w: ((3 - w % 3) % 3, 0, h % 2, 1),
    )
    return lambda x: fn.pad(x, amounts(*x.shape[2:]), mode)


@step
def index(s):
    def cells(x, axis):
        return torch.arange(x.shape[axis])

    return s.pick(
        lambda x: x[:, :, (cells(x, 2) * 3 - 4) % x.shape[2]],
        lambda x: x[..., -1 - cells(x, 3) // 2],
        lambda x: x[:, :, cells(x, 2)[:, None] // 2, (cells(x, 3) - 1).abs()],
        lambda x: x.index_select(3, torch.arange(x.shape[3] - 1, -1, -2)),
        lambda x: x - x[:, :, -1:] + x[-1, :, x.shape[2] // 2, None],
        lambda x: x[:, [1, 0, -1, 1, 2, 2][: s.c]],
        lambda x: x.index_select(2, torch.div(cells(x, 2) - 3, 2, rounding_mode="floor") + 2),
        lambda x: x.index_select(2, torch.div(cells(x, 2) - 3, 2, rounding_mode="trunc") + 1),
        lambda x: x.index_select(3, torch.fmod(cells(x, 3) - 4, 3) + 2),
    )


@step
def write(s):
    form = s.pick("slice", "column", "mask", "indices", "sum", "triangle")

    def overwrite(x):
        y = x.clone()
        if form == "slice":
            y[:, :, 1:-1:2] = x[:, :, :-2:2].sin()
        elif form == "column":
            y[..., -1] += x[..., 0]
        elif form == "mask":
            y = y.masked_fill(ramp(x, 3) >= x.shape[3] // 2 + 1, 0.3)
        elif form == "indices":
            y[:, :, torch.tensor([2, 0])] = x[:, :, -2:] * 2
        elif form == "sum":
            y = y.scatter_add(3, (torch.arange(x.shape[3]) // 2).expand(x.shape), x.sin())
        else:
            y = x.tril(1) + x.triu(-1) / 2
        return y

    return overwrite


@step
def rearrange(s):
    def even(x):
        return x[:, :, : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2]

    def windows(x):
        n, c, h, w = x.shape
        blocks = x.reshape(n, c, h // 2, 2, w // 2, 2)
        return (blocks - blocks.mean((3, 5), keepdim=True) / 2).transpose(3, 5).reshape(n, c, h, w)

    return s.pick(
        lambda x: x.transpose(2, 3).flip(2),
        lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda x: fn.pixel_shuffle(torch.cat([x, x.sin(), -x, x.tanh()], 1), 2),
        lambda x: fn.pixel_unshuffle(even(x), 2)[:, 1::4],
        lambda x: windows(even(x)),
        lambda x: torch.cat([x[..., x.shape[3] // 2 :], -x[..., : x.shape[3] // 2]], -1),
        lambda x: torch.cat(x.split([1, s.c - 1], 1)[::-1], 1),
        lambda x: torch.cat(x.chunk(2, 2)[::-1], 2),
        lambda x: torch.stack([x, x.cos()], -1).flatten(3),
        lambda x: x.repeat(1, 1, 2, 1)[:, :, 2:],
        lambda x: x.repeat_interleave(2, 3),
        lambda x: fn.unfold(x, 3, padding=1).unflatten(1, (s.c, 9))[:, :, 2].reshape(x.shape),
    )


@step
def scale_by_sizes(s):
    factor = s.pick(
        lambda h, w: (h * w) ** -0.5 * 8,
        lambda h, w: h / w,
        lambda h, w: (h - w) // 3 / 8 + 1.1,
        lambda h, w: (h - 2 * w) % 5 / 4 + 0.5,
        lambda h, w: -h % w / 8 + 0.5,
        lambda h, w: (3 - h) // w / 2 + 2.1,
        lambda h, w: abs(h - w) / 8 + 0.5,
    )
    return lambda x: x * factor(*x.shape[2:])
