"""A small model with the awkward traits of a streaming voice detector.

An If on the scalar `rate` picks one of two networks, whose weights are Constant nodes inside its
branches. Each takes one frame of its own length, and squeezes the frames' axis "if its size is 1",
which an LSTM then relies on. The state has the examples along its second axis.
"""

import numpy as np

from tests.support.onnx_models import make_model

FRAMES = {16000: 12, 8000: 6}


def _constant(name, rng, *shape):
    values = ", ".join(map(str, rng.normal(size=shape).ravel().round(3) / 2))
    return f"{name} = Constant<value = float{list(shape)} {{{values}}}>()"


def _branch(tag, frame):
    rng = np.random.default_rng(frame)
    weights = {"filter": (3, 1, frame), "input": (1, 8, 3), "recurrent": (1, 8, 2), "head": (2, 1)}
    text = "\n".join(_constant(f"@{k}_weight", rng, *shape) for k, shape in weights.items())
    text += f"""
        @wave = Unsqueeze(input, one)
        @frames = Conv<strides = [{frame}]>(@wave, @filter_weight)
        @count = Shape<start = 2>(@frames)  @single = Equal(@count, one)
        @features = If(@single) <then_branch = a () => (@a) {{ @a = Squeeze(@frames, two) }},
                                 else_branch = b () => (@b) {{ @b = Identity(@frames) }}>
        @steps = Unsqueeze(@features, zero)
        @h, @c = Split<num_outputs = 2>(state)
        @all, @h2, @c2 = LSTM<hidden_size = 2>(
            @steps, @input_weight, @recurrent_weight, , , @h, @c)
        @next = Concat<axis = 0>(@h2, @c2)
        @last = Squeeze(@h2, zero)  @logit = MatMul(@last, @head_weight)  @p = Sigmoid(@logit)"""
    return f"{tag} () => (@p, @next) {{ {text} }}".replace("@", f"{tag}_")


def voice_detector():
    return make_model(
        f"""g (float[?, ?] input, float[2, ?, 2] state, int64 rate)
            => (float[?, 1] output, float[?, ?, ?] next_state) {{
            is_wide = Equal(rate, high)
            output, next_state = If(is_wide) <
                then_branch = {_branch("wide", FRAMES[16000])},
                else_branch = {_branch("narrow", FRAMES[8000])}> }}""",
        high=16000,
        zero=[0],
        one=[1],
        two=[2],
    )


def recordings(rate, count=5):
    rng = np.random.default_rng(rate)
    shapes = {"input": (count, FRAMES[rate]), "state": (2, count, 2)}
    arrays = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    return arrays | {"rate": np.array(rate)}
