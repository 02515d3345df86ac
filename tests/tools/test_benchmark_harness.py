import math
import os
import sys
from functools import partial

import pytest

from benchmarks import harness, heats, steps
from benchmarks.contenders import Contender, Start
from benchmarks.frameworks import in_gradir
from benchmarks.harness import Timing
from benchmarks.heats import Entry, Result
from benchmarks.workloads import WORKLOADS


def flags(text):
    return steps.parse_arguments(f"--device cpu --threads 1 --seconds 0 --rounds 2 {text}".split())


def result(losses=(2.0, 1.0), seconds=1.0):
    return Result(Start(list(losses), 0, None), Timing([seconds]))


def small(contender, precision="float32"):
    return Entry("mlp-small", precision, contender)


def test_contenders_take_turns_and_report_medians():
    clock = iter([1, 10, 2, 20, 9, 30])
    timings = harness.alternate(dict.fromkeys("ab", partial(next, clock)), rounds=3)
    assert (timings["a"].median, str(timings["b"])) == (2, "20000 ms ± 25%")


@pytest.mark.parametrize("loss", [1.1, math.nan])
def test_a_peer_that_trains_differently_is_a_fault(loss):
    results = {
        small("gradir"): result(),
        small("torch"): result(),
        small("jax"): result([2.0, loss]),
        small("gradir", "float16"): result([3.0, 2.0]),
    }
    (fault,) = steps.find_faults(results, "cpu").values()
    assert fault.startswith("jax on mlp-small in float32 trains differently")


def test_contenders_start_side_by_side_and_one_that_fails_spares_the_rest():
    heat = [small("gradir", "float8"), small("gradir")]
    job = steps.make_job(WORKLOADS["mlp-small"], "cpu", threads=1)
    results = heats.run(heat, {"mlp-small": job}, flags("--jobs 2"))
    failed, timed = results.values()
    assert failed.startswith("OptionError") and "float8" in failed
    assert (len(set(timed.start.losses)), len(timed.timing.samples)) == (3, 2)


def test_a_contender_that_does_not_answer_is_given_up():
    contender = Contender({}, timeout=0)
    assert (contender.start(), contender.failure) == (None, "no answer in 0 s")
    contender.join()


def test_an_entry_without_memory_runs_again_alone(monkeypatch):
    ran = []

    def run(heat, jobs, args):
        ran.append([entry.contender for entry in heat])
        failures = {"torch": "OutOfMemoryError: CUDA out of memory", "jax": "ImportError"}
        return {entry: failures.get(entry.contender, result()) for entry in heat}

    monkeypatch.setattr(heats, "run", run)
    list(steps.run_heats([small("gradir"), small("torch"), small("jax")], flags("")))
    assert ran == [["gradir", "torch", "jax"], ["torch"]]


def test_a_gpu_compiles_all_of_a_contenders_workloads_at_once_if_they_fit():
    args = flags("")
    vars(args).update(steps.GPU_DEFAULTS)
    entries = list(steps.list_entries(args))
    packed = heats.by_contender(entries, gpu_gib=66)
    assert sorted(str(entry) for heat in packed for entry in heat) == sorted(map(str, entries))
    assert all(sum(entry.gpu_gib for entry in heat) <= 66 for heat in packed)
    assert [len(heat) for heat in packed if heat[0].contender == "torch-compile"] == [10]


def test_a_run_for_a_gpu_goes_by_contender_and_reports_a_failure_last(monkeypatch, capsys):
    def run(heat, jobs, args):
        ran.append((heat[0].contender, len(heat)))
        return {entry: "Crash" if entry.contender == "portable" else result() for entry in heat}

    ran = []
    monkeypatch.setattr(heats, "run", run)
    monkeypatch.setattr(harness, "describe_gpu", lambda index: ("Some card", 80))
    monkeypatch.setattr(steps, "require_device", lambda device: device)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["steps", "--device", "cuda", "--workloads", "mlp-small"])
    with pytest.raises(SystemExit, match="portable on mlp-small in float16 failed: Crash"):
        steps.main()
    assert ran == [(k, 2) for k in ("gradir", "torch-channels-last", "torch-compile", "portable")]
    out = capsys.readouterr().out
    assert "cuda (Some card)" in out and out.count("1.00x") == 2


def test_the_portable_path_is_no_peer(capsys):
    results = {
        small("gradir"): result(seconds=2),
        small("portable"): result(seconds=1),
        small("torch"): result(seconds=3),
        small("jax"): "ImportError",
    }
    steps.print_summary(list(results), results)
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[2].split("|")[3:-1]]
    assert cells == ["2000 ms ± 0%", "1000 ms ± 0%", "3000 ms ± 0%", "failed", "1.50x"]


@pytest.mark.parametrize(
    ("name", "published"),
    [("resnet-50", 25_557_032), ("deeplab", 39_638_869), ("mobilenet", 3_504_872)],
)
def test_the_networks_have_the_published_sizes(name, published):
    parameters = in_gradir.loss_graph(WORKLOADS[name]).parameters
    assert sum(tensor.size for tensor in parameters.values()) == published


def test_the_work_of_a_step_is_three_products_for_each_convolution_but_the_first():
    one = 2 * 8 * 32 * 32 * 128 * 128 * 9
    assert steps.convolution_work("atrous-2") == (4 * 3 - 1) * one
