"""Random image networks with convolutions, control flow and dynamic sizes, for property tests."""

import itertools

import numpy as np

import gradir as gr
from gradir import nn


class RandomNetwork:
    """The same seed gives the same network. Its input is `x`, and its scalar result `loss`."""

    def __init__(self, seed):
        self.rng, self._numbers = np.random.default_rng(seed), itertools.count()
        self.channels = self.pick(2, 3, 4, 32)  # only wide layers are given the fast forms
        self.shape = (self.pick("n", 2), self.pick("h", 8), self.pick("w", 9, 12), self.channels)
        x = gr.input("x", self.shape)
        y = self.layers(x)
        weights = gr.cos(gr.arange(y.size).astype("float32")).reshape(y.shape)
        self.graph = gr.Graph({"y": y, "loss": gr.sum(y * weights)})

    def layers(self, x):
        y = self.convolution(x)
        for _ in range(self.pick(1, 2, 3)):
            y = self.pick(self.block, self.block, self.resample)(y)
        return y

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self):
        drawn = {"n": self.pick(1, 2, 3), "h": self.pick(5, 8, 11), "w": self.pick(4, 7, 12)}
        return {name: size for name, size in drawn.items() if name in self.shape}

    def feeds(self, sizes):
        return {"x": self.rng.normal(size=[sizes.get(n, n) for n in self.shape]).astype("float32")}

    def weight(self, *shape):
        value = self.rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        return gr.parameter(f"w{next(self._numbers)}", value)

    def block(self, x, depth=0):
        """A few layers that keep the shape. Compound ones nest two deep."""
        simple = [self.convolution, self.convolution, self.activation, self.normalization, self.mix]
        compound = [self.residual, self.branch, self.repeat, self.recur, self.couple, self.blocked]
        for _ in range(self.pick(1, 2)):
            is_compound = depth < 2 and self.rng.random() < 0.45 / (1 + depth)
            x = self.pick(*compound)(x, depth + 1) if is_compound else self.pick(*simple)(x)
        return x

    def convolution(self, x):
        size, rate = (
            self.pick((3, 3), (3, 3), (1, 1), (2, 3), (5, 5)),
            self.pick(1, 1, 2, 2, (2, 3)),
        )
        if self.rng.random() < 0.2:
            kernel = self.weight(*size, self.channels, 1) * self.channels**0.5
            return nn.depthwise_conv2d(x, kernel, 1, "SAME", dilations=rate)
        y = nn.atrous_conv2d(x, self.weight(*size, self.channels, self.channels), rate, "SAME")
        return self.pick(lambda: y, lambda: y + self.weight(self.channels))()

    def activation(self, x):
        smooth = [gr.tanh, nn.gelu, nn.sigmoid, nn.softmax, nn.softplus, gr.sin]
        return self.pick(nn.relu, nn.relu, nn.leaky_relu, *smooth)(x)

    def normalization(self, x):
        scale, offset = self.weight(self.channels), self.weight(self.channels)
        if self.channels > 3 and self.rng.random() < 0.5:
            return nn.layer_norm(x, scale, offset, epsilon=0.1)
        return nn.fused_batch_norm(x, scale, offset, epsilon=0.1)[0]

    def mix(self, x):
        return self.pick(
            lambda: gr.flip(x, self.pick(1, 2, 3)),
            lambda: x @ self.weight(self.channels, self.channels),
            lambda: x * gr.mean(x, self.pick(0, (1, 2), 3), keepdims=True) + x,
            lambda: gr.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)])[:, :-1, 2:],
            lambda: gr.swapaxes(self.convolution(gr.swapaxes(x, 1, 2)), 1, 2),
            lambda: nn.avg_pool(x, 3, 1, "SAME"),
            lambda: nn.dropout(x, rate=0.25, seed=next(self._numbers)),
            lambda: gr.where(x > 0.5, gr.sqrt(x), x),
        )()

    def resample(self, x):
        kernel = self.weight(3, 2, self.channels, self.channels)
        n, h, w, c = x.shape
        return self.pick(
            lambda: nn.conv2d(x, kernel, 2, "SAME"),
            lambda: nn.conv2d(x, kernel, (1, 2), [(0, 0), (2, 1), (0, 1), (0, 0)]),
            lambda: nn.conv2d_transpose(x, kernel, (n, 2 * h, w, c), (2, 1)),
            lambda: nn.max_pool(x + gr.sin(nn.conv2d(x, kernel, 1, "SAME")), 2, 2, "SAME"),
            lambda: nn.resize(x, (6, 5)),
            lambda: gr.concatenate([x, gr.tanh(x)], self.pick(0, 1))[:, :, ::2],
        )()

    def residual(self, x, depth):
        return x + self.block(x, depth)

    def couple(self, x, depth):
        first = x + self.block(other := gr.sin(x), depth)
        return first * 0.5 - (other + self.block(first, depth))

    def blocked(self, x, depth):
        """A block between space-to-batch and its inverse, as converted models have it."""
        pads = [(0, size % 2) for size in x.shape[1:3]]
        return nn.batch_to_space(
            self.block(nn.space_to_batch(x, (2, 2), pads), depth), (2, 2), pads
        )

    def branch(self, x, depth):
        is_positive = gr.sum(x * self.weight(self.channels)) > 0.1
        return gr.cond(is_positive, self.block, self.block, x, depth)

    def repeat(self, x, depth):
        def step(carry, _):
            return gr.tanh(self.block(carry, depth)) + x, None

        return gr.scan(step, x, length=self.pick(0, 1, 2, 2))[0]

    def recur(self, x, depth):
        def step(carry, row):
            carry = gr.tanh(carry @ self.weight(self.channels, self.channels) + row)
            return carry, carry * row

        rows = gr.moveaxis(x, 1, 0)
        return gr.moveaxis(gr.scan(step, rows[0], rows, reverse=self.pick(False, True))[1], 0, 1)


class RandomCouplings(RandomNetwork):
    """Additive couplings of random blocks, behind a random stem."""

    def layers(self, x):
        a, b = (self.activation(self.convolution(x)) for _ in range(2))
        for _ in range(self.pick(3, 4)):
            z = self.pick(self.block, self.gated)(b, 1)
            a, b = b, self.pick(gr.add, gr.subtract)(a, z)
        return a * gr.tanh(b)

    def gated(self, x, depth):
        y = self.convolution(x)
        return self.block(y, depth) * gr.tanh(gr.max(y, (1, 2), keepdims=True))


def assert_agree(found, expected, tolerance=2e-4):
    """A gradient that cancels to 0, such as a bias's before a norm, is judged by the others."""
    floor = max(np.abs(value).max() for value in expected.values()) / 20
    for name, value in expected.items():
        limit = tolerance * max(np.abs(value).max(), floor)
        np.testing.assert_allclose(found[name], value, 0, limit, err_msg=name, equal_nan=False)
