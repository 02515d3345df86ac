"""Cuts a long run of children into parts, where the fewest tensors cross."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Grouping, Item, vertices_of
from gradir.tools.viewer.naming import part_labels
from gradir.tools.viewer.placement import FEW_TERMINALS
from gradir.tools.viewer.scene import Kind, Scene

_MOST_PARTS = 22
_USUAL_PARTS = 12
_SMALLEST_PART = 3
_FEWEST_CUTS = 2


def split(block: Block, scene: Scene) -> None:
    """In a residual network, the parts are its residual blocks."""
    run, aside = _run_of(block, scene)
    cuts = _cuts(scene, [vertices_of(child) for child in run])
    pieces = [run[start:end] for start, end in itertools.pairwise([0, *cuts, len(run)])]
    block.children = aside
    for piece, label in zip(pieces, part_labels(scene, pieces), strict=True):
        is_small = len(piece) < _SMALLEST_PART
        block.children += piece if is_small else [Block(Grouping.PART, label, piece)]


def _run_of(block: Block, scene: Scene) -> tuple[list[Item], list[Item]]:
    """The children in the order of the forward pass, and the few that have no place in it."""
    starts: dict[Item, int] = {}
    others: dict[Item, int] = {}
    for child in block.children:
        members = vertices_of(child)
        ops = [i for i in members if scene.vertices[i].is_forward_op]
        weights = [i for i in members if scene.vertices[i].kind in (Kind.PARAMETER, Kind.STATE)]
        readers = [reader for index in members for reader in scene.readers[index]]
        if ops or (weights and readers):
            starts[child] = max(ops) if ops else min(readers) - 1
        else:
            others[child] = min(members)
    if len(others) > FEW_TERMINALS:
        starts, others = starts | others, {}
    return sorted(starts, key=starts.__getitem__), list(others)


def _cuts(scene: Scene, run: Sequence[Sequence[int]]) -> list[int]:
    """All places that are as narrow as the narrowest in the middle, or a share of very many.

    Of two such places, one before a layer is the better, and best if it follows a pool.
    """
    crossings = _crossings(scene, run)
    layers = [
        [v.layer for index in members if (v := scene.vertices[index]).layer] for members in run
    ]
    costs = [
        (crossing, not after, not any("Pool" in layer for layer in before))
        for crossing, before, after in zip(crossings, [[], *layers], layers, strict=False)
    ]
    middle = sorted(costs[len(run) // 4 : -(len(run) // 4) or None])
    limit = middle[:_FEWEST_CUTS][-1]
    cuts = [place for place in range(1, len(run)) if costs[place] <= limit]
    pieces = [end - start for start, end in itertools.pairwise([0, *cuts, len(run)])]
    if len(pieces) <= _MOST_PARTS and max(pieces) >= _SMALLEST_PART:
        return cuts
    spacing = max(len(run) // _USUAL_PARTS, _SMALLEST_PART)
    kept = [0]
    for cut in cuts:
        if cut - kept[-1] >= spacing:
            kept.append(cut)
    return kept[1:] or cuts[-1:]


def _crossings(scene: Scene, run: Sequence[Sequence[int]]) -> list[int]:
    """For each place in the run, how many tensors are made on one side and read on the other.

    Gradients would only repeat the forward pass, so they count where there is none.
    """
    place = {index: number for number, members in enumerate(run) for index in members}
    place = {i: n for i, n in place.items() if scene.vertices[i].role is Role.FORWARD} or place
    steps: Counter[int] = Counter()
    for index, number in place.items():
        touched = [number, *(place[reader] for reader in scene.readers[index] if reader in place)]
        steps[min(touched) + 1] += 1
        steps[max(touched) + 1] -= 1
    return list(itertools.accumulate(steps[cut] for cut in range(len(run) + 1)))
