"""The processes that train together, and all that is asked of MPI."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from gradir.extras import install_hint, require_extra
from gradir.ir import Array
from gradir.ir.errors import DeviceError, GradirError, first_line

Value = TypeVar("Value")
_SLURM_SIZE = "SLURM_STEP_NUM_TASKS"  # unlike SLURM_NTASKS, a batch script's own process lacks it
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", _SLURM_SIZE)
"""Open MPI's, MPICH's and srun's. An mpiexec may itself use srun, so the first one counts."""
_SLURM_HINT = (
    "start them with srun --mpi=pmix or --mpi=pmi2, whichever the MPI library supports; "
    f"for separate trainings, unset {_SLURM_SIZE}"
)


class Ranks:
    """The ranks of an mpi4py communicator, or without one, this process alone."""

    def __init__(self, communicator: Any = None) -> None:
        self.rank: int = 0 if communicator is None else communicator.Get_rank()
        self.size: int = 1 if communicator is None else communicator.Get_size()
        self.communicator = communicator if self.size > 1 else None
        if self.communicator is not None:
            _abort_on_uncaught_errors()

    @classmethod
    def of_launcher(cls) -> Ranks:
        """Those that mpiexec or srun started. For a lone process, MPI is not even imported."""
        variable = next((name for name in _SIZE_VARIABLES if os.environ.get(name)), None)
        started = int(os.environ[variable]) if variable else 1
        if started == 1 and "PMIX_RANK" not in os.environ:
            return cls()
        ranks = cls(_mpi().COMM_WORLD)
        if ranks.size < started:
            raise DeviceError(
                f"{started} processes were started, but MPI sees {ranks.size}",
                hint=_SLURM_HINT
                if variable == _SLURM_SIZE
                else "use the mpiexec of the MPI library that mpi4py loads",
            )
        return ranks

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_this_host(self, value: Value) -> tuple[int, list[Value]]:
        """This rank's place among those on its machine, and the value that each of them gives."""
        if self.communicator is None:
            return 0, [value]
        pairs = self.gather((_mpi().Get_processor_name(), value))
        near = [rank for rank, (host, _) in enumerate(pairs) if host == pairs[self.rank][0]]
        return near.index(self.rank), [pairs[rank][1] for rank in near]

    def add_up(self, vector: Array) -> None:
        """Replace `vector` by the sum of all ranks'."""
        if self.communicator is not None:
            self.communicator.Allreduce(_mpi().IN_PLACE, vector)

    def gather(self, value: Value) -> list[Value]:
        return [value] if self.communicator is None else self.communicator.allgather(value)

    def from_first(self, work: Callable[[], Value]) -> Value:
        """What `work` returns on rank 0, which alone calls it. Its error is raised on all."""
        if self.communicator is None:
            return work()
        outcome: Value | GradirError | None = None
        if self.is_first:
            try:
                outcome = work()
            except GradirError as error:
                outcome = error
        result: Value | GradirError = self.communicator.bcast(outcome)
        if isinstance(result, GradirError):
            raise result
        return result

    def abort_at_exit(self) -> None:
        """End the whole job when this process ends, since the others would wait for it for ever."""
        if self.communicator is not None:
            _abort_at_exit()


@cache
def _mpi() -> Any:
    try:
        return require_extra("mpi4py.MPI", "mpi", "training under mpiexec")
    except RuntimeError as error:  # mpi4py is there, but finds no library
        raise DeviceError(
            f"MPI does not load: {first_line(error)}", hint=install_hint("mpi")
        ) from None


def _abort_at_exit() -> None:
    require_extra("mpi4py.run", "mpi", "training under mpiexec").set_abort_status(1)


@cache
def _abort_on_uncaught_errors() -> None:
    report = sys.excepthook

    def hook(*exception: Any) -> None:
        _abort_at_exit()
        report(*exception)

    sys.excepthook = hook
