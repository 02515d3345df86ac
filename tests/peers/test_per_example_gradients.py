"""The benchmark of per-example gradients compares equal results."""

import pytest

from benchmarks import per_example


@pytest.mark.parametrize("name", per_example.MODELS)
def test_the_gradients_agree_with_pytorch(name):
    calls = per_example.contenders(name, batch=3, threads=1)  # raises if they differ
    assert len(calls["generated"]()) == len(calls["torch"]())
