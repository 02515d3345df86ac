"""Runs a training step on shards of each batch: side by side on MPI ranks, or one after another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import INT64, Array, Graph, GraphError, Target
from gradir.ir.errors import DeviceError, FeedError, GradirError
from gradir.ir.options import require_count
from gradir.passes.batch_growth import refuse_batch_sums
from gradir.passes.given_gradients import refuse_given_gradients
from gradir.passes.splitting import SHARD, SHARE, TOTALS, VECTOR, split_step
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import (
    Batch,
    as_arrays,
    count_examples,
    fixed_batch_size,
    take_rows,
)
from gradir.runtime.cores import allowed_cores, share_of_cores
from gradir.runtime.devices import cuda_problem
from gradir.runtime.gpus import gpu_identities
from gradir.runtime.program import Program
from gradir.runtime.ranks import Ranks
from gradir.runtime.session import Session


class ShardedSession(Session):
    """A training step whose batch is shared among the ranks, which take `accumulate` turns each.

    `communicator` is mpi4py's; by default the ranks are those that mpiexec started, if it did.
    Every rank must make the same calls with the same batches. The loss must be a mean over the
    examples or their labels, and only scalar outputs are returned. Other options are those of
    `gr.compile`, except that by default each rank takes its own GPU, or its share of the cores.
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
        place, cores = self._ranks.on_this_host(allowed_cores())
        if threads is None and len(cores) > 1:
            threads = share_of_cores(cores[place], cores)
        options |= {"device": _own_device(device, self._ranks), "threads": threads}
        super().__init__(step, **options)
        if not step.updates:
            raise GraphError("only a training step can be sharded", hint="use gr.training_step")
        refuse_batch_sums(step)
        refuse_given_gradients(step)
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
            gradient, update, totals = self._parts
            batch = {} if feeds is None else feeds
            with rows_of(batch):
                known = {} if totals is None else {TOTALS: self._add_up(totals, batch)}
                total = self._add_up(gradient, batch, known, as_mean=True)
            return update.step({VECTOR: total}, self._buffers, on_device)

    def _add_up(
        self, part: Program, feeds: Batch, known: Batch | None = None, *, as_mean: bool = False
    ) -> Array:
        """The sum of all shards' vectors, or their mean by the shards' sizes."""
        total, failure = None, None
        unread = (self.graph.inputs.keys() | {SHARD, SHARE}) - part.graph.inputs.keys()
        try:
            for share, shard in self._own_shards(feeds):
                given = {**shard, **(known or {}), SHARE: share}
                given = {name: value for name, value in given.items() if name not in unread}
                vector = part.step(given, self._buffers)[VECTOR]
                if as_mean:
                    vector *= share
                total = vector if total is None else np.add(total, vector, out=total)
        except GradirError as error:
            failure = error
        if total is None:
            nothing = part.graph.outputs[VECTOR]
            total = np.zeros(int(nothing.size), nothing.dtype)
        total[-1] = failure is not None
        self._ranks.add_up(total)
        if total[-1]:
            raise next(filter(None, self._ranks.gather(failure)))
        return total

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
    def _parts(self) -> tuple[Program, Program, Program | None]:
        """All run on the session's buffers, so that the weights never leave the device."""
        split = split_step(self.graph)
        unreported, logs = replace(self._options, report=None), self._size_logs
        return (
            Program(split.gradient, self._options, self.settings, logs["gradient"]),
            Program(split.update, unreported, self.settings, logs["update"]),
            Program(split.totals, unreported, self.settings, logs["totals"])
            if split.totals
            else None,
        )


def ranks_of(session: Session) -> Ranks:
    return session._ranks if isinstance(session, ShardedSession) else Ranks()


def _own_device(device: str, ranks: Ranks) -> str:
    if ranks.size == 1 or device not in ("auto", "cuda"):
        return device
    place, visible = ranks.on_this_host(gpu_identities())
    index = _free_gpu(visible[: place + 1])
    gpu = Target("cuda", index or 0)
    unusable = cuda_problem(gpu)
    taken = f"the ranks before rank {ranks.rank} take all {len(visible[place])} that it sees"
    outcomes = ranks.gather((unusable, taken if index is None else None))
    if device == "auto" and all(unusable for unusable, _ in outcomes):
        return "cpu"
    if problem := next((problem for pair in outcomes for problem in pair if problem), None):
        hint = "start one rank for each GPU, or name one device for all, such as cuda:0 or cpu"
        raise DeviceError(f"not every rank has a GPU of its own: {problem}", hint=hint)
    return str(gpu)


def _free_gpu(visible: Sequence[Sequence[bytes]]) -> int | None:
    """The last rank's number for its GPU, if each takes the first free one that it sees."""
    taken, index = set(), None
    for gpus in visible:
        index = next((i for i, gpu in enumerate(gpus) if gpu not in taken), None)
        if index is not None:
            taken.add(gpus[index])
    return index
