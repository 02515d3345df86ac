"""Times a LoRA step of two language models beside PyTorch with PEFT, and measures peak memory.

Each side has a fresh process. SmolLM2 has 4-bit weights in gradir, and float32 ones in PyTorch.
The models are downloaded and exported on the first run. Linux only.
"""

from __future__ import annotations

import multiprocessing
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import harness
from examples.pretrained import REPOSITORIES, prepare

TARGETS = {"distilgpt2": ["c_attn"], "smollm2": ["q_proj", "v_proj"]}
RANK, RATE = 8, 1e-3
MIB = 2**20
Step = Callable[[], float]
"""Takes one step, and returns the loss."""


@dataclass(frozen=True)
class Job:
    name: str
    file: Path
    args: Namespace

    def batch(self) -> dict[str, np.ndarray]:
        ids = np.random.default_rng(0).integers(1000, 20000, (self.args.batch, self.args.length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


def in_gradir() -> Callable[[Job], Step]:
    import gradir as gr
    from gradir.ir.caches import without_caches
    from gradir.tools.commands.objective import NEXT_TOKEN, with_loss

    def build(job: Job) -> Step:
        targets = [f"*{target}*" for target in TARGETS[job.name]]
        model = gr.finetune.add_lora(without_caches(gr.load(job.file)), targets, RANK)
        objective = with_loss(model, NEXT_TOKEN, None, None, has_labels=True)
        step = gr.training_step(objective, gr.optim.AdamW(RATE))
        session = gr.compile(step, device="cpu", threads=job.args.threads, kernels=job.args.kernels)
        batch = job.batch()
        return lambda: float(session.run(batch)["loss"])

    return build


def in_torch() -> Callable[[Job], Step]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def build(job: Job) -> Step:
        torch.set_num_threads(job.args.threads)
        base = AutoModelForCausalLM.from_pretrained(REPOSITORIES[job.name], dtype=torch.float32)
        config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=TARGETS[job.name])
        model = get_peft_model(base, config).eval()  # without dropout, like the exported file
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], RATE)
        batch = {name: torch.from_numpy(array) for name, array in job.batch().items()}

        def step() -> float:
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    return build


CONTENDERS = {"gradir": in_gradir, "PyTorch with PEFT": in_torch}
_step: Step
"""The step of this process's contender."""


def start(contender: str, job: Job) -> tuple[int, float, float]:
    """The memory after the imports, the seconds from there to the first loss, and that loss."""
    global _step
    build = CONTENDERS[contender]()
    imported, began = resident("VmRSS"), time.perf_counter()
    _step = build(job)
    loss = _step()
    seconds = time.perf_counter() - began
    for _ in range(2):
        _step()
    return imported, seconds, loss


def time_step(seconds: float) -> float:
    return harness.seconds_per_call(_step, seconds)


def resident(field: str) -> int:
    return (harness.process_memory(field) or 0) // MIB


def race(job: Job) -> list[list[object]]:
    """A row for each contender. They take turns, each in its own process."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in CONTENDERS}

        def call(name: str, function: Callable[..., object], *arguments: object) -> object:
            return pools[name].submit(function, *arguments).result()

        starts = {name: call(name, start, name, job) for name in pools}
        timers = {name: partial(call, name, time_step, job.args.seconds) for name in pools}
        timings = harness.alternate(timers, job.args.rounds)
        peaks = {name: call(name, resident, "VmHWM") for name in pools}
    baseline = timings["PyTorch with PEFT"].median
    rows = []
    for name, (imported, seconds, loss) in starts.items():
        speed = [timings[name], f"{baseline / timings[name].median:.2f}x"]
        memory = [f"{peaks[name]} MiB", f"{peaks[name] - imported} MiB"]
        rows.append([job.name, name, *speed, *memory, f"{seconds:.0f} s", f"{loss:.4f}"])
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--folder", type=Path, default=Path("out"), help="where the exported models are kept")
    add("--batch", type=int, default=4)
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--kernels", default="auto")
    add("--threads", type=int, default=len(harness.usable_cores()))
    add("--rounds", type=int, default=7, help="turns that each contender takes")
    add("--seconds", type=float, default=0.3, help="the least length of a turn")
    args = parser.parse_args()
    print(f"{harness.describe_machine('cpu', args.threads)}; {args.batch} x {args.length} tokens\n")
    files = {name: harness.in_fresh_process(prepare, name, args.folder) for name in args.models}
    rows = [row for name, file in files.items() for row in race(Job(name, file, args))]
    header = ["Model", "Framework", "Step", "Speed", "Peak", "Above imports", "Start", "First loss"]
    harness.print_markdown(header, rows)


if __name__ == "__main__":
    main()
