"""Chooses the form of each convolution, by its own cost and that of changing layouts around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from gradir.ir import FLOAT32, Graph, Node, Tensor, product
from gradir.ops.shape import Transpose
from gradir.passes.forms.cost import copy_cost, estimate, fixed_tensors
from gradir.passes.forms.forms import DIRECT, Blocked, FilterProducts, Form, fast_forms
from gradir.passes.forms.geometry import Geometry, Part, images_of, parts_of, result_part
from gradir.passes.forms.grouping import group_by_convolution
from gradir.passes.forms.problem import Problem
from gradir.passes.layout.transposes import permutable_regions
from gradir.passes.report import note
from gradir.passes.typical import TypicalSizes

Timer: TypeAlias = Callable[[Graph], float]
"""The seconds that a graph takes on the device."""

_LEAST_GAIN = 0.9
"""The model is rough, so another form must beat the direct one by this factor."""
_WORTH_TIMING = 2.0
"""Forms that the model puts this far behind the best are not timed."""


@dataclass(frozen=True, eq=False)
class Trio:
    """The ops of one convolution of the user's: the forward one and its gradients."""

    nodes: tuple[Node, ...]
    geometry: Geometry
    problem: Problem
    """If it is dilated, that of its space-to-batch form differs: see `fast_problem`."""

    @property
    def fast_problem(self) -> Problem:
        geometry = self.problem.geometry
        if not geometry.window.is_dilated or self.geometry.blocking_obstacle:
            return self.problem
        return replace(self.problem, geometry=geometry.blocked(geometry.blocking))

    def problem_for(self, form: Form) -> Problem:
        return self.problem if form.takes_dilation else self.fast_problem

    @property
    def is_empty(self) -> bool:
        geometry = self.problem.geometry
        return not product(geometry.shape(Part.INPUT)) * geometry.filters

    @property
    def images(self) -> list[tuple[Part, Tensor]]:
        return list(dict.fromkeys(pair for node in self.nodes for pair in images_of(node).items()))


@dataclass(frozen=True)
class Choice:
    form: Form
    reason: str


class Chooser:
    """Decides by the cost model, or by measurements if it has a timer."""

    def __init__(
        self, has_cost_model: bool, timer: Timer | None = None, *, only_direct: bool = False
    ) -> None:
        self._has_cost_model, self._timer, self._only_direct = has_cost_model, timer, only_direct

    def worth_blocking(self, graph: Graph, dilated: Collection[Node]) -> list[Node]:
        """Those of the nodes that have a faster form on blocked images."""
        kept: list[Node] = []
        wanted = set(dilated)
        for trio, choice in self.choose(graph, blocking=True).items():
            if trio.nodes[0] in wanted and choice.form.takes_dilation:
                note(f"left dilated: the {trio.geometry}, because {choice.reason}")
            elif trio.nodes[0] in wanted:
                kept += trio.nodes
        return kept

    def choose(self, graph: Graph, *, blocking: bool = False) -> dict[Trio, Choice]:
        """With `blocking`, dilated convolutions are judged as if in space-to-batch form."""
        choices, costs = {}, {}
        for trio in _find_trios(graph):
            obstacle, others = self._obstacle(trio, blocking), self._gpu_forms(trio, blocking)
            pixel_major_costs = {} if obstacle else self._costs(trio)
            if others and self._timer:
                timed = {f: self._timer(trio.problem_for(f).probe(f)) for f in [DIRECT, *others]}
                # The modelled cost of changing layouts would only blur a contest among these.
                every = timed | pixel_major_costs
                costs[trio] = every if _cheapest(every).is_pixel_major else timed
            elif others and max(trio.geometry.window.kernel) == 1:
                choices[trio] = Choice(FilterProducts(), "a Conv would have an image-sized kernel")
            elif obstacle:
                choices[trio] = Choice(DIRECT, obstacle)
            else:
                costs[trio] = pixel_major_costs
        favourites = {trio: _cheapest(table) for trio, table in costs.items()}
        pixel_major = {trio for trio, form in favourites.items() if form.is_pixel_major}
        blocked = {trio for trio, form in favourites.items() if isinstance(form, Blocked)}
        shared = _shared_images(graph, list(costs), pixel_major)
        shared_blocks = _shared_images(graph, list(costs), blocked) if blocked else set()
        for trio, table in costs.items():
            speed = _relative_speed(trio, table)
            totals = {
                form: cost
                + speed * _border_cost(trio, form, shared)
                + self._blocking_cost(trio, form, shared_blocks)
                for form, cost in table.items()
            }
            best = min(cost for form, cost in totals.items() if form != DIRECT)
            basis = "measured" if self._timer else "estimated"
            reason = f"the best other form takes {best / totals[DIRECT]:.2f} of the time, {basis}"
            choices[trio] = Choice(_cheapest(totals), reason)
        return choices

    def _gpu_forms(self, trio: Trio, blocking: bool) -> list[Form]:
        """The channels-first candidates, which gain only where Conv is cuDNN's."""
        geometry = trio.geometry
        if self._has_cost_model or self._only_direct or trio.is_empty:
            return []
        has_products = Part.FILTER in trio.problem.results and geometry.groups == 1
        forms: list[Form] = [FilterProducts()] if has_products else []
        if blocking and geometry.window.is_dilated and not geometry.blocking_obstacle:
            forms += [Blocked(form) for form in (DIRECT, *forms)]
        return forms

    def _obstacle(self, trio: Trio, blocking: bool) -> str | None:
        """Why no pixel-major form is considered, or None."""
        geometry, dtype = trio.geometry, trio.problem.dtype
        if self._only_direct:
            return "only the direct form is allowed"
        if not (self._has_cost_model or self._timer):
            return "cuDNN runs it, and other forms are used on CUDA only where tuning finds a gain"
        if dtype != FLOAT32:
            return f"the other forms are for float32, not {dtype}"
        if geometry.groups > 1:
            return "the other forms need all channels in one group"
        if not geometry.has_fixed_start:
            return "its padding is known only at run time"
        if geometry.window.is_dilated and (not blocking or geometry.blocking_obstacle):
            return "it is dilated"
        return "it is empty" if trio.is_empty else None

    def _costs(self, trio: Trio) -> dict[Form, float]:
        """Of the direct form and the pixel-major ones."""
        fast = trio.fast_problem
        costs = {form: _modelled_cost(fast, form) for form in fast_forms(fast.geometry)}
        if self._timer is None:
            return {DIRECT: _modelled_cost(trio.problem, DIRECT), **costs}
        limit = min(costs.values()) * _WORTH_TIMING
        timed = {form: self._timer(fast.probe(form)) for form in costs if costs[form] <= limit}
        return {DIRECT: self._timer(trio.problem.probe(DIRECT)), **timed}

    def _blocking_cost(self, trio: Trio, form: Form, shared: set[tuple[Trio, Tensor]]) -> float:
        """To enter and leave space-to-batch form, unless a neighbour stays in it."""
        if not (self._timer and isinstance(form, Blocked)):
            return 0.0
        parts = [part for part, x in trio.images if (trio, x) not in shared]
        return sum(self._timer(trio.problem.blocking_probe(part)) for part in parts)


def _relative_speed(trio: Trio, costs: Mapping[Form, float]) -> float:
    """This device's seconds for one of the model's, or 0 if no candidate is pixel-major."""
    fastest = min(
        (form for form in costs if form.is_pixel_major), key=costs.__getitem__, default=None
    )
    return costs[fastest] / _modelled_cost(trio.fast_problem, fastest) if fastest else 0.0


@lru_cache(maxsize=4096)
def _modelled_cost(problem: Problem, form: Form) -> float:
    return estimate(problem.probe(form))


def _cheapest(costs: Mapping[Form, float]) -> Form:
    return min(costs, key=lambda form: costs[form] * (_LEAST_GAIN if form == DIRECT else 1))


def _find_trios(graph: Graph) -> list[Trio]:
    groups = group_by_convolution(graph)
    sizes, fixed = TypicalSizes(graph), fixed_tensors(graph) if groups else set()
    trios = []
    for nodes in groups:
        geometry, dtype = Geometry.of(nodes[0]), nodes[0].outputs[0].dtype
        results = tuple(part for part in Part if part in map(result_part, nodes))
        is_fixed = all(parts_of(node)[Part.FILTER] in fixed for node in nodes)
        problem = Problem(geometry.at_typical_sizes(sizes), results, is_fixed, dtype)
        trios.append(Trio(tuple(nodes), geometry, problem))
    return trios


def _shared_images(
    graph: Graph, trios: Sequence[Trio], promising: set[Trio]
) -> set[tuple[Trio, Tensor]]:
    """The images that are likely to change their layout anyway, for another promising trio."""
    seeds = [x for trio in trios for _, x in trio.images]
    regions = permutable_regions(graph, seeds)
    region_of = {x: index for index, region in enumerate(regions) for x in region.tensors}
    users: dict[int, set[Trio]] = defaultdict(set)
    for trio in promising:
        for _, x in trio.images:
            users[region_of[x]].add(trio)
    return {
        (trio, x)
        for trio in trios
        for _, x in trio.images
        if len(users[region_of[x]]) > (trio in users[region_of[x]])
    }


def _border_cost(trio: Trio, form: Form, shared: set[tuple[Trio, Tensor]]) -> float:
    geometry, cost = trio.problem.geometry, 0.0
    is_channels_last = any(isinstance(x.op, Transpose) for _, x in trio.images)
    for part, x in trio.images:
        shape = geometry.shape(part)
        elements, channels = int(product(shape)), int(shape[1])
        if (trio, x) in shared:
            cost += 0 if form.is_pixel_major else copy_cost(elements, 1)
        elif is_channels_last:
            cost += copy_cost(elements, channels if form.is_pixel_major else 1)
        elif form.is_pixel_major:
            cost += copy_cost(elements, 1)
        if form.is_pixel_major and geometry.window.is_dilated and (trio, x) not in shared:
            blocked = int(product(trio.fast_problem.geometry.shape(part)))
            copies = 1 if blocked == elements else 2  # padding or cropping is one more
            cost += copies * copy_cost(blocked, channels * int(geometry.batch))
    return cost
