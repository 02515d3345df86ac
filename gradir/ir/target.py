"""What passes and the exporter know about the device."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gradir.ir.errors import OptionError


@dataclass(frozen=True)
class Target:
    """A kind of device, "cpu" or "cuda". It need not exist on this machine."""

    kind: str = "cpu"
    index: int = 0

    @classmethod
    def parse(cls, device: str) -> Target:
        match = re.fullmatch(r"cpu|cuda(?::(\d+))?", device) if isinstance(device, str) else None
        if not match:
            raise OptionError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
        return cls(device.partition(":")[0], int(match[1] or 0))

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.index else self.kind


CPU = Target("cpu")
CUDA = Target("cuda")
