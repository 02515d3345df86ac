"""The forms of a convolution, and the pass that gives each convolution its fastest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradir.ir import Graph, Node, Tensor, derived_from, transform
from gradir.passes.bodies import in_bodies
from gradir.passes.forms.choice import Chooser
from gradir.passes.forms.forms import DIRECT, Form
from gradir.passes.forms.geometry import Geometry, parts_of, result_part
from gradir.passes.forms.labels import in_region
from gradir.passes.report import note
from gradir.passes.simplification import simplify


def choose_forms(graph: Graph) -> Graph:
    """Give each convolution the form that should be fastest on a CPU, such as Winograd's."""
    return choose_forms_by(graph, Chooser(has_cost_model=True))


def choose_forms_by(graph: Graph, chooser: Chooser) -> Graph:
    graph = in_bodies(graph, lambda body: choose_forms_by(body, chooser))
    plan: dict[Node, tuple[Form, str]] = {}
    for number, (trio, choice) in enumerate(chooser.choose(graph).items(), 1):
        name = choice.form.describe(trio.geometry)
        note(f"{trio.geometry}: {name}; {choice.reason}")
        if choice.form != DIRECT:
            nodes = [node for node in trio.nodes if result_part(node) in choice.form.results]
            plan |= dict.fromkeys(nodes, (choice.form, f"{name} #{number}"))
    return apply_forms(graph, plan) if plan else graph


def apply_forms(graph: Graph, plan: Mapping[Node, tuple[Form, str]]) -> Graph:
    """Build each planned node in its form, as a region within any that it is in already."""

    def build(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node not in plan:
            return None
        form, label = plan[node]
        *given, result = parts_of(node)
        region = f"{node.origin.region}/{label}".removeprefix("/")
        with derived_from(in_region(node, region)):
            return [form.build(Geometry.of(node), result, dict(zip(given, operands, strict=True)))]

    return simplify(transform(graph, build))
