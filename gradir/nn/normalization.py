"""Normalisation in TensorFlow's conventions. Statistics are float32 for float16 data."""

from __future__ import annotations

from typing import NamedTuple

from gradir import ops
from gradir.ir import Axes, OptionError, ShapeError, Tensor, TensorLike, product
from gradir.ir.dims import max_dim
from gradir.ir.options import require_count
from gradir.ir.types import normalize_axes, require_kind
from gradir.nn.formats import Format
from gradir.ops import normalization
from gradir.ops.statistics import centered_moments, widened


class FusedBatchNorm(NamedTuple):
    y: Tensor
    batch_mean: Tensor
    batch_variance: Tensor


def moments(
    x: TensorLike, axes: Axes, shift: object = None, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `axes`. As in TensorFlow, `shift` is not used."""
    x = _data(x)
    _, mean, variance = centered_moments(x, axes)
    dropped = [] if keepdims else normalize_axes(axes, x.ndim)
    mean, variance = (ops.squeeze(t, dropped).astype(x.dtype) for t in (mean, variance))
    return mean, variance


def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    offset: TensorLike | None,
    scale: TensorLike | None,
    variance_epsilon: float,
) -> Tensor:
    """(x - mean) / sqrt(variance + variance_epsilon) * scale + offset. The operands broadcast."""
    x = _data(x)
    gamma, beta = (None if p is None else _statistic(p, x) for p in (scale, offset))
    statistics = _statistic(mean, x), _statistic(variance, x)
    return normalization.normalize_by(x, *statistics, gamma, beta, variance_epsilon)


def batch_norm_with_global_normalization(
    input: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    beta: TensorLike,
    gamma: TensorLike,
    variance_epsilon: float,
    scale_after_normalization: bool,
    *,
    data_format: str = "NHWC",
) -> Tensor:
    """`batch_normalization` by a vector of each. Without scaling, `gamma` is not used."""
    x = _data(input)
    form = Format.of(x, data_format)
    given = {"the mean": mean, "the variance": variance, "beta": beta}
    m, v, b = (form.per_channel(what, _statistic(p, x), x) for what, p in given.items())
    g = _per_channel("gamma", gamma if scale_after_normalization else None, form, x)
    return normalization.normalize_by(x, m, v, g, b, variance_epsilon)


def fused_batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    *,
    exponential_avg_factor: float = 1.0,
) -> FusedBatchNorm:
    """Normalise each channel by the batch's statistics, or for inference by the given ones.

    Training divides by the biased variance, and returns the unbiased one. With an
    `exponential_avg_factor` below 1, it returns the given statistics moved that far towards these.
    """
    x = _data(x)
    form = Format.of(x, data_format)
    gamma, beta = _scale_and_offset(scale, offset, form, x)
    old = [_per_channel("the mean", mean, form, x), _per_channel("the variance", variance, form, x)]
    statistics = [statistic for statistic in old if statistic is not None]
    if len(statistics) < 2 and (not is_training or exponential_avg_factor != 1):
        raise OptionError("inference and moving averages need both a mean and a variance")
    if not is_training:
        y = normalization.normalize_by(x, statistics[0], statistics[1], gamma, beta, epsilon)
        return FusedBatchNorm(y, *(statistic.reshape(-1) for statistic in statistics))
    y, batch_mean, biased = normalization.batch_norm(x, form.other_axes, gamma, beta, epsilon)
    count = product(x.shape[axis] for axis in form.other_axes)
    correction = ops.constant(count, biased.dtype) / max_dim(count - 1, 1)
    new = [batch_mean.reshape(-1), biased.reshape(-1) * correction]
    if exponential_avg_factor != 1:
        new = [
            before.reshape(-1) * (1 - exponential_avg_factor) + now * exponential_avg_factor
            for before, now in zip(statistics, new, strict=True)
        ]
    return FusedBatchNorm(y, *new)


def layer_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Normalise over `axis`. `scale` and `offset` have the sizes of those axes, in order."""
    x = _data(x)
    axes = sorted(normalize_axes(axis, x.ndim))
    sizes = tuple(x.shape[a] for a in axes)

    def spread(what: str, value: TensorLike | None) -> Tensor | None:
        if value is None:
            return None
        parameter = _statistic(value, x)
        if parameter.shape != sizes:
            raise ShapeError(f"{what} {parameter.type} does not fit axes {axes} of {x.type}")
        return parameter.reshape([n if a in axes else 1 for a, n in enumerate(x.shape)])

    gamma, beta = spread("the scale", scale), spread("the offset", offset)
    return normalization.layer_norm(x, axes, gamma, beta, epsilon)


def group_norm(
    x: TensorLike,
    groups: int,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NHWC",
) -> Tensor:
    """Normalise each sample's `groups` runs of channels apart. `scale` and `offset` are vectors."""
    x = _data(x)
    form = Format.of(x, data_format)
    gamma, beta = _scale_and_offset(scale, offset, form, x)
    groups = require_count("groups", groups)
    y = normalization.group_standardize(form.to_channels_first(x), groups, epsilon)
    y = form.from_channels_first(y)
    y = y if gamma is None else y * gamma.astype(x.dtype)
    return y if beta is None else y + beta.astype(x.dtype)


def instance_norm(
    x: TensorLike,
    scale: TensorLike | None = None,
    offset: TensorLike | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NHWC",
) -> Tensor:
    """`group_norm` with a group for each channel."""
    x = _data(x)
    channels = int(x.shape[Format.of(x, data_format, [3, 4, 5]).channel_axis])
    return group_norm(x, channels, scale, offset, epsilon=epsilon, data_format=data_format)


def local_response_normalization(
    input: TensorLike,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    *,
    data_format: str = "NHWC",
) -> Tensor:
    """input * (bias + alpha * s)^-beta, where s sums the squares of channels within the radius."""
    x, radius = _data(input), require_count("depth_radius", depth_radius, least=0)
    axis = Format.of(x, data_format).channel_axis
    return normalization.local_response_norm(x, axis, (radius, radius), bias, alpha, beta)


def l2_normalize(x: TensorLike, axis: Axes = None, epsilon: float = 1e-12) -> Tensor:
    """x / sqrt(max(sum(x * x), epsilon)), with the sum over `axis`, or over everything."""
    x = _data(x)
    wide = widened(x)
    length = ops.sqrt(ops.maximum(ops.square(wide).sum(axis, keepdims=True), epsilon))
    return (wide * (1 / length)).astype(x.dtype)


def _data(x: TensorLike) -> Tensor:
    tensor = ops.as_tensor(x)
    require_kind("normalise", tensor.type, "f")
    return tensor


def _statistic(value: TensorLike, x: Tensor) -> Tensor:
    return widened(ops.as_tensor(value, widened(x).dtype))


def _per_channel(what: str, value: TensorLike | None, form: Format, x: Tensor) -> Tensor | None:
    return None if value is None else form.per_channel(what, _statistic(value, x), x)


def _scale_and_offset(
    scale: TensorLike | None, offset: TensorLike | None, form: Format, x: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    return _per_channel("the scale", scale, form, x), _per_channel("the offset", offset, form, x)
