"""The public surface, read off the code: modules, their names, and the members of their classes."""

import inspect
from dataclasses import dataclass, fields, is_dataclass

import gradir as gr
from gradir.runtime.gradient_check import GradientCheck
from gradir.tools.viewer.views import View

MODULES = [
    gr,
    gr.nn,
    gr.nn.initializers,
    gr.optim,
    gr.random,
    gr.models,
    gr.finetune,
    gr.passes,
    gr.runtime,
]
RESULTS = [GradientCheck, View]
"""Public functions return these, but they have no public name."""
MADE_BY_GRADIR = {
    gr.Emitter,
    gr.Tensor,
    gr.optim.Optimizer,
    gr.runtime.Profile,
    gr.runtime.Session,
    *RESULTS,
}
"""Their constructors are internal."""
INTERNAL = {
    gr.Graph: "consumers named_tensors outer_size_names results",
    gr.Op: "attributes binds_sizes bodies is_random map_bodies size_names with_sizes",
    gr.Emitter: "body",
    gr.Tensor: "describe index inputs node op origin",
    gr.TensorType: "with_sizes",
    gr.optim.Optimizer: "updates",
    gr.passes.AdaptiveScale: "in_scope",
    gr.runtime.Profile: "kernels seconds",
    gr.runtime.ShardedSession: "shards take_first_state",
}
"""Members that other layers use, and that therefore have no underscore."""
ATTRIBUTES = {
    gr.Graph: (gr.Graph({"y": gr.constant(0)}), "inputs outputs updates"),
    gr.Report: (gr.Report(), "stages"),
    gr.nn.Layer: (gr.nn.Layer("sample"), "name"),
}
"""Those that a constructor sets, each with an instance to look at."""


@dataclass(frozen=True)
class Entry:
    module: str
    name: str
    parameters: list[str] | None
    summary: str = ""
    bases: tuple[str, ...] = ()

    @property
    def signature(self):
        return "" if self.parameters is None else f"({', '.join(self.parameters)})"


def entries():
    named = [(m, name, getattr(m, name)) for m in MODULES for name in sorted(m.__all__)]
    named += [(gr, kind.__name__, kind) for kind in RESULTS]
    classes = {value for *_, value in named if inspect.isclass(value)}
    for module, name, value in named:
        if not inspect.isclass(value):
            yield _entry(module, name, value)
        elif issubclass(value, Exception):
            kinds = [k for k in value.__mro__[1:-3] if k in classes or k.__module__ == "builtins"]
            bases = tuple(kind.__name__ for kind in kinds)
            yield Entry(module.__name__, name, None, _summary(value), bases)
        else:
            parameters = None if value in MADE_BY_GRADIR else _parameters(value)
            yield Entry(module.__name__, name, parameters, _summary(value))
            for member, content in _members(value, classes).items():
                yield _entry(module, f"{name}.{member}", content)


def _entry(module, name, value):
    is_function = callable(value) and not inspect.ismodule(value)
    parameters = _parameters(value) if is_function else None
    return Entry(module.__name__, name, parameters, _summary(value))


def _members(kind, public):
    """Without those of public base classes, and without fields that the constructor shows."""
    found = {}
    for owner in reversed(kind.__mro__[:-1]):
        if owner is kind or owner not in public:
            found |= vars(owner)
    hidden = {name for owner in kind.__mro__ for name in INTERNAL.get(owner, "").split()}
    own_fields = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    if kind in MADE_BY_GRADIR:
        found |= dict.fromkeys(own_fields)
    else:
        hidden |= set(own_fields)
    sample, attributes = ATTRIBUTES.get(kind, (None, ""))
    found |= dict.fromkeys(name for name in attributes.split() if hasattr(sample, name))
    return {
        name: found[name]
        for name in sorted(found.keys() - hidden)
        if name == "__call__" or not name.startswith("_")
    }


def _parameters(function):
    """As they are written, but without annotations, which may change."""
    signature = inspect.signature(function)
    plain = [
        p.replace(annotation=p.empty, default=_Text("...") if _is_code(p) else p.default)
        for p in signature.parameters.values()
        if p.name != "self"
    ]
    texts = [str(p) for p in plain]
    kinds = [p.kind for p in plain]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        texts.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if count := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        texts.insert(count, "/")
    return texts


class _Text(str):
    __repr__ = str.__str__


def _is_code(parameter):
    return parameter.default is not parameter.empty and repr(parameter.default).startswith("<")


def _summary(value):
    """The docstring's first line, unless that is inherited, or made up by `dataclass`."""
    has_own = callable(value) or inspect.ismodule(value) or hasattr(value, "__get__")
    line = ((has_own and value.__doc__) or "").partition("\n")[0]
    return "" if inspect.isclass(value) and line.startswith(f"{value.__name__}(") else line
