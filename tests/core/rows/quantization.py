"""Ops on quantised tensors."""

import numpy as np

import gradir as gr
from gradir.ops.quantization import UINT8, Dequantize, ToCodes, Unpack
from tests.support.table import Row, integers


def octets(*shape):
    return integers(0, 256, *shape, dtype="uint8")


def unpacked(packed, bits):
    fields = np.unpackbits(packed, -1, bitorder="little").reshape(len(packed), -1, bits)
    return fields.astype(int) @ (1 << np.arange(bits))


ROWS = [
    Row("unpack 4 bits", Unpack(4), octets("n", 24), reference=lambda x: unpacked(x, 4)),
    Row("unpack 2 bits", Unpack(2), octets("n", 12), reference=lambda x: unpacked(x, 2)),
    Row(
        "unpack with signs",
        Unpack(4, signed=True),
        octets("n", 7),
        reference=lambda x: (unpacked(x, 4) + 8) % 16 - 8,
    ),
    Row(
        "dequantize",
        lambda packed, scale, zero: Dequantize()(Unpack(4)(packed), scale, zero) / 8,
        octets("n", 3, 8),
        ("n", 3, 1),
        integers(0, 16, 3, 1, dtype="uint8"),
    ),
    Row(
        "to codes",
        lambda x: x * ToCodes(UINT8)(gr.arange(4).astype(x.dtype)).astype(x.dtype),
        ("n", 4),
    ),
]
