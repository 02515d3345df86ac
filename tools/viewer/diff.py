"""Lays two scenes over each other, and marks what was added, removed and changed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from gradir.tools.viewer.scene import Change, Kind, Operand, Scene, Vertex

_NAMED_KINDS = (Kind.INPUT, Kind.OUTPUT, Kind.PARAMETER, Kind.STATE)
_NO_MATCH = -1


def compare(before: Scene, after: Scene, *, same_sites: bool) -> Scene:
    """The vertices of `after`, with those that only `before` has where they used to be.

    `same_sites` says that one graph was made from the other, so that their sites correspond.
    """
    matching = _Matching(before, after)
    matching.run(same_sites)
    return _merge(before, after, matching.earlier, same_sites)


class _Matching:
    """Pairs vertices in rounds, from the surest evidence to the weakest."""

    def __init__(self, before: Scene, after: Scene) -> None:
        self.before, self.after = before, after
        self.earlier: dict[int, int] = {}
        """For a vertex of `after`, its counterpart."""
        self._old = dict(enumerate(before.vertices))
        self._new = dict(enumerate(after.vertices))

    def run(self, same_sites: bool) -> None:
        def place(vertex: Vertex) -> Hashable:
            return vertex.op, vertex.role, vertex.site if same_sites else vertex.scope

        self._pair_by(lambda v: (v.op, v.name) if v.kind in _NAMED_KINDS else None)
        self._pair_by(lambda v: (v.types, v.checksum) if v.kind is Kind.CONSTANT else None)
        self._pair_by_operands(lambda v: (place(v), v.attributes))
        self._pair(*(_downstream_hashes(scene, place) for scene in (self.before, self.after)))
        self._pair_by_operands(place)
        self._pair_by(lambda v: (place(v), v.attributes, v.types) if v.operands else None)
        self._pair_by(lambda v: place(v) if v.operands and v.kind is Kind.OP else None)

    def _pair_by(self, key: Callable[[Vertex], Hashable]) -> None:
        self._pair(*({i: key(v) for i, v in side.items()} for side in (self._old, self._new)))

    def _pair(self, *keys: dict[int, Hashable]) -> None:
        old_keys, new_keys = keys
        waiting = self._waiting(old_keys.__getitem__)
        for index in list(self._new):
            self._take(index, waiting.get(new_keys[index]))

    def _pair_by_operands(self, key: Callable[[Vertex], Hashable]) -> None:
        """Follow the dataflow: each pair that is found lets the next one be found."""
        old = self._old
        waiting = self._waiting(lambda i: (key(old[i]), old[i].operands))
        for index, vertex in list(self._new.items()):
            if vertex.kind is Kind.OP:
                self._take(index, waiting.get((key(vertex), _former(vertex, self.earlier))))

    def _waiting(self, key: Callable[[int], Hashable]) -> dict[Hashable, deque[int]]:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index in self._old:
            waiting[key(index)].append(index)
        waiting.pop(None, None)
        return waiting

    def _take(self, index: int, candidates: deque[int] | None) -> None:
        if candidates:
            self.earlier[index] = candidates.popleft()
            del self._new[index], self._old[self.earlier[index]]


def _former(vertex: Vertex, earlier: dict[int, int]) -> tuple[tuple[int, int], ...]:
    """The operands, by their numbers in the earlier scene."""
    return tuple([(earlier.get(index, _NO_MATCH), result) for index, result in vertex.operands])


def _downstream_hashes(scene: Scene, place: Callable[[Vertex], Hashable]) -> dict[int, Hashable]:
    """Equal for vertices from which the way to the outputs is the same."""
    hashes: dict[int, Hashable] = {}
    for index in reversed(range(len(scene.vertices))):
        vertex = scene.vertices[index]
        own = vertex.name if vertex.kind in _NAMED_KINDS else place(vertex)
        readers = frozenset([hashes.get(reader) for reader in scene.readers[index]])
        hashes[index] = hash((own, vertex.attributes, vertex.checksum, readers))
    return hashes


def _merge(before: Scene, after: Scene, earlier: dict[int, int], same_sites: bool) -> Scene:
    later = {old: new for new, old in earlier.items()}
    removed_after: dict[int, list[int]] = defaultdict(list)
    last = _NO_MATCH
    for old in range(len(before.vertices)):
        if old in later:
            last = later[old]
        else:
            removed_after[last].append(old)

    order = [(before, old) for old in removed_after[_NO_MATCH]]
    for new in range(len(after.vertices)):
        order += [(after, new), *((before, old) for old in removed_after.get(new, ()))]
    new_places = {i: place for place, (side, i) in enumerate(order) if side is after}
    old_places = {i: place for place, (side, i) in enumerate(order) if side is before}
    old_places |= {old: new_places[new] for old, new in later.items()}
    sites = {before.vertices[old].site: after.vertices[new].site for old, new in later.items()}
    unused_site = 1 + max((abs(v.site) for v in [*before.vertices, *after.vertices]), default=0)

    merged = Scene(assumed=after.assumed)
    for side, index in order:
        vertex = side.vertices[index]
        places = new_places if side is after else old_places
        operands = tuple([Operand(places[i], result) for i, result in vertex.operands])
        copy = replace(vertex, operands=operands, measured=None)
        if side is before:
            copy.change = Change.REMOVED
            if not same_sites:
                copy.site = sites.get(vertex.site, vertex.site + 2 * unused_site)
        elif index not in earlier:
            copy.change = Change.ADDED
        else:
            copy.differences = tuple(_differences(before, after, index, earlier, same_sites))
            copy.change = Change.CHANGED if copy.differences else None
        merged.add(copy)
    return merged


def _differences(
    before: Scene, after: Scene, index: int, earlier: dict[int, int], same_sites: bool
) -> Iterator[tuple[str, str, str]]:
    old, new = before.vertices[earlier[index]], after.vertices[index]
    was, now = dict(old.attributes), dict(new.attributes)
    for name in was | now:
        if was.get(name) != now.get(name):
            yield name, was.get(name, "none"), now.get(name, "none")
    if old.types != new.types:
        yield "type", ", ".join(old.types), ", ".join(new.types)
    elif old.checksum != new.checksum and was == now:
        yield "values", f"checksum {old.checksum:08x}", f"checksum {new.checksum:08x}"
    if _former(new, earlier) != old.operands:
        read, reads = _list_operands(before, old.operands), _list_operands(after, new.operands)
        if read != reads:
            yield "operands", read, reads
        elif not same_sites:  # after a pass, it only means that equal nodes were merged
            yield "operands", read, f"{reads} (other nodes)"


def _list_operands(scene: Scene, operands: Sequence[Operand]) -> str:
    def label(vertex: Vertex) -> str:
        if vertex.kind is Kind.CONSTANT:
            return dict(vertex.attributes).get("value", vertex.op)
        return vertex.op if vertex.kind is Kind.OP else vertex.name

    return ", ".join(label(scene.vertices[operand.vertex]) for operand in operands)
