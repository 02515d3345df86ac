from argparse import Namespace
from functools import partial

import pytest

from benchmarks import harness, steps
from benchmarks.contenders import Start
from benchmarks.workloads import WORKLOADS


def test_contenders_take_turns_and_report_medians():
    clock = iter([1, 10, 2, 20, 9, 30])
    timings = harness.alternate(dict.fromkeys("ab", partial(next, clock)), rounds=3)
    assert (timings["a"].median, str(timings["b"])) == (2, "20000 ms ± 25%")


def test_a_peer_that_trains_differently_stops_the_benchmark():
    starts = {"gradir": Start([2.0, 1.0], 0, None), "jax": Start([2.0, 1.1], 0, None)}
    with pytest.raises(SystemExit, match="jax trains differently"):
        steps.require_same_losses("jax", starts, 1e-3)


def test_a_workload_is_timed_in_a_process_of_its_own():
    flags = Namespace(device="cpu", threads=1, peers=[], rounds=2, seconds=0)
    starts, timings = steps.race(WORKLOADS["mlp-small"], flags)
    assert (len(set(starts["gradir"].losses)), len(timings["gradir"].samples)) == (3, 2)


def test_the_work_of_a_step_is_three_products_for_each_convolution_but_the_first():
    one = 2 * 8 * 32 * 32 * 128 * 128 * 9
    assert steps.convolution_work(WORKLOADS["atrous-2"]) == (4 * 3 - 1) * one
