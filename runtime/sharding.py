"""Runs a training step on shards of each batch: side by side on MPI ranks, or one after another."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import INT64, Graph, GraphError, Target
from gradir.ir.errors import DeviceError, FeedError, GradirError
from gradir.ir.options import require_count
from gradir.passes.batch_growth import refuse_batch_sums
from gradir.passes.splitting import SHARD, VECTOR, split_step
from gradir.runtime.batches import (
    Batch,
    as_arrays,
    count_examples,
    fixed_batch_size,
    take_rows,
)
from gradir.runtime.devices import cuda_problem
from gradir.runtime.program import Program
from gradir.runtime.ranks import Ranks
from gradir.runtime.session import Session


class ShardedSession(Session):
    """A training step whose batch is shared among the ranks, which take `accumulate` turns each.

    `communicator` is mpi4py's; by default the ranks are those that mpiexec started, if it did.
    Every rank must make the same calls with the same batches. The loss must be a mean over the
    batch, and only scalar outputs are returned. Other options are those of `gr.compile`, except
    that by default each rank takes its own GPU, or its share of the cores.
    """

    def __init__(
        self,
        step: Graph,
        communicator: Any = None,
        *,
        accumulate: int = 1,
        device: str = "auto",
        threads: int | None = None,
        **options: Any,
    ) -> None:
        require_count("accumulate", accumulate)
        self._ranks = Ranks.of_launcher() if communicator is None else Ranks(communicator)
        self._accumulate = accumulate
        place, neighbours = self._ranks.on_this_host()
        if threads is None and neighbours > 1:
            threads = _own_cores(neighbours)
        options |= {"device": _own_device(device, place, self._ranks), "threads": threads}
        super().__init__(step, **options)
        if not step.updates:
            raise GraphError("only a training step can be sharded", hint="use gr.training_step")
        refuse_batch_sums(step)
        self.take_first_state()

    @property
    def rank(self) -> int:
        """This process's number. Let rank 0 alone print and save."""
        return self._ranks.rank

    @property
    def shards(self) -> int:
        """Into how many parts a batch is cut, unless the graph fixes their size."""
        return self._ranks.size * self._accumulate

    def take_first_state(self) -> None:
        """Give every rank the state of rank 0."""
        if self._ranks.size > 1:
            state = self.state
            self.load_state({k: self._ranks.from_first(state[k].view) for k in state})

    def load_state(self, state: Mapping[str, ArrayLike]) -> None:
        with self._lock:
            graph = self.graph
            super().load_state(state)
            if self.graph is not graph:  # frozen state is compiled into the parts
                self.__dict__.pop("_parts", None)

    def run(
        self, feeds: Mapping[str, Any] | None = None, *, on_device: bool = False
    ) -> dict[str, Any]:
        """One step on the whole batch. If it fails on one rank, it fails on all."""
        with self._lock:
            gradient, update = self._parts
            total, failure = None, None
            try:
                for share, shard in self._own_shards({} if feeds is None else feeds):
                    vector = gradient.step(shard, self._buffers)[VECTOR]
                    vector *= share
                    total = vector if total is None else np.add(total, vector, out=total)
            except GradirError as error:
                failure = error
            if total is None:
                nothing = update.graph.inputs[VECTOR]
                total = np.zeros(int(nothing.size), nothing.dtype)
            total[-1] = failure is not None
            self._ranks.add_up(total)
            if total[-1]:
                raise next(filter(None, self._ranks.gather(failure)))
            outputs = update.step({VECTOR: total}, self._buffers, on_device)
            self._buffers.swap()
            return outputs

    def _own_shards(self, feeds: Batch) -> Iterable[tuple[float, Batch]]:
        """Each with its share of the batch. A small batch leaves some ranks without any."""
        batch = as_arrays(feeds)
        if not (examples := count_examples(batch)):
            raise FeedError("the batch holds no examples")
        fixed = fixed_batch_size(self.graph.inputs)
        if fixed and examples % fixed:
            raise FeedError(
                f"{examples} examples cannot be cut into the model's batches of {fixed}"
            )
        shards = examples // fixed if fixed else self.shards
        for number in range(self.rank, shards, self._ranks.size):
            start, end = (examples * n // shards for n in (number, number + 1))
            if end > start:
                rows = take_rows(batch, slice(start, end))
                yield (end - start) / examples, {**rows, SHARD: np.array(number, INT64)}

    @cached_property
    def _parts(self) -> tuple[Program, Program]:
        """Both run on the session's buffers, so that the weights never leave the device."""
        split = split_step(self.graph)
        return (
            Program(split.gradient, self._options, self.settings),
            Program(split.update, replace(self._options, report=None), self.settings),
        )


def ranks_of(session: Session) -> Ranks:
    return session._ranks if isinstance(session, ShardedSession) else Ranks()


def _own_device(device: str, place: int, ranks: Ranks) -> str:
    if ranks.size == 1 or device not in ("auto", "cuda"):
        return device
    gpu = Target("cuda", place)
    problems = [problem for problem in ranks.gather(cuda_problem(gpu)) if problem]
    if device == "auto" and len(problems) == ranks.size:
        return "cpu"
    if problems:
        hint = "start one rank for each GPU, or name one device for all, such as cuda:0 or cpu"
        raise DeviceError(f"not every rank has a GPU of its own: {problems[0]}", hint=hint)
    return str(gpu)


def _own_cores(neighbours: int) -> int:
    """An equal share, or fewer if the launcher has bound this rank to fewer."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(allowed, cores // neighbours))
