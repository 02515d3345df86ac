"""Runs a training step on shards of each batch: side by side on MPI ranks, or one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import INT64, Array, Graph, GraphError, Target
from gradir.ir.binding import recurrent_states
from gradir.ir.errors import DeviceError, FeedError, GradirError
from gradir.ir.mapped import require_unchanged
from gradir.ir.options import require_count
from gradir.passes.batch_growth import refuse_batch_sums
from gradir.passes.given_gradients import refuse_given_gradients
from gradir.passes.splitting import SHARD, SHARE, VECTOR, split_step, totals_input
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import (
    Batch,
    as_arrays,
    count_examples,
    fixed_batch_size,
    take_rows,
)
from gradir.runtime.checkpoints import Digests, without
from gradir.runtime.cores import allowed_cores, share_of_cores
from gradir.runtime.datasets import Rows
from gradir.runtime.devices import cuda_problem
from gradir.runtime.gpus import gpu_identities
from gradir.runtime.program import Program
from gradir.runtime.ranks import Ranks
from gradir.runtime.session import Session


class Watcher(NamedTuple):
    """Sees each of this rank's shards, with its `outputs`, before the state is updated."""

    see: Callable[[Batch, Mapping[str, Array]], None]
    outputs: Sequence[str]
    extras: Sequence[str]
    """The arrays of a batch that are only for the watcher."""


class _Shard(NamedTuple):
    number: int
    share: float
    """Of the batch's examples."""
    rows: Batch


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
        self._watcher: Watcher | None = None
        self._shard_outputs: list[str] = []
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
        if self._ranks.size == 1:
            return
        with self._lock:
            state = self._views()
            frozen = dict(Digests(without(state, self.graph.updates)))
            everyones = self._ranks.gather(frozen)
            differing = [k for k in frozen if any(own[k] != frozen[k] for own in everyones)]
            for name in self.graph.updates:  # one at a time, since each arrives as a copy
                value = self._ranks.from_first(state[name].view)
                if not self._ranks.is_first:
                    self.load_state({name: value})
            self.load_state({name: self._ranks.from_first(state[name].view) for name in differing})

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
            require_unchanged(self._files)
            self._recall_loans()
            gradient, update, rounds = self._parts
            batch, known = {} if feeds is None else feeds, dict[str, Array]()
            shards = cache(lambda: self._own_shards(batch))  # `_add_up` shares a failure to read
            with rows_of(batch):
                for number, totals in enumerate(rounds):
                    known[totals_input(number)] = self._add_up(totals, shards, known)
                total = self._add_up(gradient, shards, known, is_gradient=True)
            return update.step({VECTOR: total}, self._buffers, on_device, copies=False)

    @contextmanager
    def _watched(self, watcher: Watcher) -> Iterator[None]:
        if not {*watcher.outputs} <= {*self._shard_outputs}:
            self._shard_outputs = list(watcher.outputs)
            self.__dict__.pop("_parts", None)
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def _add_up(
        self,
        part: Program,
        shards: Callable[[], list[_Shard]],
        known: Batch,
        *,
        is_gradient: bool = False,
    ) -> Array:
        """The sum of all shards' vectors. Gradients are weighted by the shards' sizes."""
        total, failure, watcher = None, None, self._watcher
        optional = {*self.graph.inputs, *known, SHARD, SHARE, *(watcher.extras if watcher else ())}
        unread = optional - part.graph.inputs.keys()
        try:
            for number, share, rows in shards():
                given = {**rows, **known, SHARD: np.array(number, INT64), SHARE: share}
                feeds = {name: given[name] for name in given if name not in unread}
                outputs = part.step(feeds, self._buffers, copies=False)
                vector = outputs.pop(VECTOR)
                if is_gradient:
                    vector *= share
                if is_gradient and watcher:
                    watcher.see(rows, outputs)
                total = vector if total is None else np.add(total, vector, out=total)
                del vector  # it is as large as the weights, and the next shard makes another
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

    def _own_shards(self, feeds: Batch) -> list[_Shard]:
        """A small batch leaves some ranks without any."""
        batch = feeds if isinstance(feeds, Rows) else as_arrays(feeds)
        states = recurrent_states(self.graph.inputs)
        examples = len(batch.rows) if isinstance(batch, Rows) else count_examples(batch, states)
        if not examples:
            raise FeedError("the batch holds no examples")
        fixed = fixed_batch_size(self.graph.inputs)
        if fixed and examples % fixed:
            raise FeedError(
                f"{examples} examples cannot be cut into the model's batches of {fixed}"
            )
        count, shards = examples // fixed if fixed else self.shards, []
        for number in range(self.rank, count, self._ranks.size):
            start, end = (examples * n // count for n in (number, number + 1))
            if end > start:
                cut = slice(start, end)
                rows = batch.part(cut) if isinstance(batch, Rows) else take_rows(batch, cut, states)
                shards.append(_Shard(number, (end - start) / examples, rows))
        return shards

    @cached_property
    def _parts(self) -> tuple[Program, Program, list[Program]]:
        """All run on the session's buffers, so that the weights never leave the device."""
        split = split_step(self.graph, self._shard_outputs)
        unreported, logs = replace(self._options, report=None), self._size_logs
        return (
            Program(split.gradient, self._options, self.settings, logs["gradient"]),
            Program(split.update, unreported, self.settings, logs["update"]),
            [
                Program(totals, unreported, self.settings, logs[f"totals {number}"])
                for number, totals in enumerate(split.totals)
            ],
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
