from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradir as gr
from gradir.runtime import program


def test_one_inference_session_serves_threads_with_their_own_shapes(monkeypatch):
    """More shapes than are kept, so that some are dropped while another thread still runs them."""
    monkeypatch.setattr(program, "_CACHED_PLANS", 3)
    weights = np.random.default_rng(0).normal(size=(24, 17)).astype("float32") / 5
    y = gr.tanh(gr.input("x", ("batch", 24)) @ gr.parameter("w", weights))
    session = gr.compile(gr.Graph({"y": y}))
    batches = [np.random.default_rng(n).normal(size=(50 + n // 8 % 5, 24)) for n in range(160)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run({"x": x})["y"], batches))
    for x, result in zip(batches, results, strict=True):
        np.testing.assert_allclose(result, np.tanh(x @ weights), atol=1e-5)


def test_a_run_sees_the_old_weights_or_the_new_but_no_mixture():
    a, b = gr.parameter("a", 0), gr.parameter("b", 0)
    session = gr.compile(gr.Graph({"y": gr.input("x", (2,)) * gr.stack([a, b])}))

    def serve(number):
        if number % 10 == 0:
            session.load_state({"a": number, "b": number})
        return session.run({"x": [1, 1]})["y"]

    with ThreadPoolExecutor(4) as pool:
        first, second = np.array(list(pool.map(serve, range(100)))).T
    assert first.tolist() == second.tolist() and first.max() == 90
