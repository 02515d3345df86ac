"""Held-out scores of the SegNet and SSD examples, for each precision and kind of loss scaling."""

import argparse
import contextlib
import importlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from benchmarks import harness

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

TASKS = ["segmentation", "detection"]
SETTINGS = {
    "float32": "--precision float32",
    "float16, adaptive": "--loss-scale adaptive",
    "float16, unscaled": "--loss-scale none",
    "float16, static 1024": "--loss-scale 1024",
    "float16, dynamic": "--loss-scale dynamic",
}


def run(task, flags, seed):
    """The score in per cent, and the number of steps that were skipped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
    ):
        common = ["--seed", str(seed), "--threads", "1", "--output", f"{folder}/picture.png"]
        score, state = importlib.import_module(task).main([*flags.split(), *common])
    return 100 * score, int(state.get("loss_scale.skipped", 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for task in options.tasks:
        results = {name: [] for name in SETTINGS}
        for seed in options.seeds:
            for name, flags in SETTINGS.items():
                results[name].append(run(task, flags, seed))
                print(f"{task}, {name}, seed {seed}: {results[name][-1][0]:.1f}", flush=True)
        rows = [_row(name, runs) for name, runs in results.items()]
        harness.print_markdown([task, "Mean", "By seed", "Skipped steps"], rows)


def _row(name, runs):
    scores, skipped = zip(*runs, strict=True)
    listed = ", ".join(f"{score:.1f}" for score in scores)
    return name, f"{np.mean(scores):.1f}", listed, ", ".join(map(str, skipped))


if __name__ == "__main__":
    main()
