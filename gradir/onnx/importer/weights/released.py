"""How earlier releases chose the parameters. A run that one of them began resumes by its rules."""

from __future__ import annotations

import numpy as np

from gradir.ir.arrays import release
from gradir.ir.types import is_float
from gradir.onnx.importer.weights.kinds import STATISTIC_NAME, WEIGHT_NAME
from gradir.onnx.importer.weights.pytorch import Record
from gradir.onnx.importer.weights.regularity import is_mask
from gradir.onnx.importer.weights.stored import Contents, Kind, Weight
from gradir.onnx.importer.weights.uses import STANDARD_SLOTS, Use, find_uses


def classify_as_released(contents: Contents, record: Record | None, rules: int) -> None:
    """Rules 1 go by use and name. Rules 2 also fix what PyTorch's newer exporter calls a buffer."""
    weights = {name: w for name, w in contents.weights.items() if not w.places[0].bodies}
    uses = find_uses(contents.nodes, weights, STANDARD_SLOTS)
    for name, weight in weights.items():
        weight.kind = _kind(name, weight, uses[name])
        release(weight.array)
        if rules == 2 and record and weight.kind is Kind.PARAMETER and _is_unlearned(name, record):
            weight.kind = Kind.STATE


def _kind(name: str, weight: Weight, uses: set[Use]) -> Kind:
    array = weight.array
    if not is_float(array.dtype) or array.ndim == 0 or array.size == 0:
        return Kind.CONSTANT
    if not weight.is_initializer:
        if Use.STATISTIC in uses:
            return Kind.STATE
        is_learned = Use.WEIGHT in uses and not np.isin(array, (0, 1)).all()
        return Kind.PARAMETER if is_learned else Kind.CONSTANT
    if Use.WEIGHT in uses:
        return Kind.PARAMETER
    if Use.STATISTIC in uses or STATISTIC_NAME.search(name):
        return Kind.STATE
    if is_mask(array):
        return Kind.CONSTANT
    is_learned = Use.BIAS in uses or (Use.OTHER in uses and array.size > 1)
    return Kind.PARAMETER if is_learned or WEIGHT_NAME.search(name) else Kind.CONSTANT


def _is_unlearned(name: str, record: Record) -> bool:
    sources = record.sources.get(name, ())
    is_learned = any(s in record.parameters or WEIGHT_NAME.search(s) for s in sources)
    is_table = bool(sources) and not is_learned and name not in record.parameters
    return name in record.buffers or is_table
