"""`gr.view`, and the object that a notebook shows."""

from __future__ import annotations

import gc
import html
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from gradir import api
from gradir.files import PathLike, write_atomically
from gradir.ir import Graph, OptionError, ShapeError
from gradir.ir.errors import FileError
from gradir.tools.viewer import story
from gradir.tools.viewer.dot import render_dot, render_svg
from gradir.tools.viewer.layout import require_graphviz
from gradir.tools.viewer.page import Step, render_page
from gradir.tools.viewer.subjects import Subject, open_subject

_PICTURES = {".svg": render_svg, ".dot": render_dot, ".gv": render_dot}
_PAGES = (".html", ".htm")
_MOST_NODES_WITH_PASSES = 5000
_PASS_OPTIONS = {"tune": False} | dict.fromkeys(["device", "atrous", "forms", "kernels"], "auto")
_PASSES_LEFT_OUT = (
    "For the passes and the plan of so large a graph, ask with --passes or passes=True."
)


class View:
    """A graph that is ready to be looked at. A notebook shows it in place."""

    def __init__(self, title: str, steps: list[Step], start: int) -> None:
        self._title, self._steps, self._start = title, steps, start

    @cached_property
    def html(self) -> str:
        """The whole page."""
        with _without_collection():
            return render_page(self._title, self._steps, self._start)

    def save(self, path: PathLike) -> None:
        """Write the page as `.html`, or the graph that it opens on as `.svg` or `.dot`."""
        path, scene = Path(path), self._steps[self._start].scene
        assert scene is not None
        render = _picture_renderer(path)
        text = render(self._title, scene) if render else self.html
        write_atomically({path: text.encode()})

    @property
    def _remarks(self) -> Sequence[str]:
        """What a command says beside writing the view."""
        verdicts = [step.scene.verdict for step in self._steps if step.scene]
        return [*(note for step in self._steps for note in step.remarks), *filter(None, verdicts)]

    def _repr_html_(self) -> str:
        return (
            f'<iframe srcdoc="{html.escape(self.html)}" sandbox="allow-scripts allow-downloads"'
            ' title="Graph" style="width: 100%; height: 680px; border: 1px solid #8884"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<View of {self._title}: save() writes it to a file>"


@contextmanager
def _without_collection() -> Iterator[None]:
    """Millions of objects are made and nearly all kept, so looking for garbage doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def view(
    model: Graph | PathLike,
    path: PathLike | None = None,
    *,
    diff: Graph | PathLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    passes: bool | None = None,
    raw: bool = False,
    **options: Any,
) -> View:
    """Draw a graph or an ONNX file, and write it to `path` (.html, .svg or .dot) if given.

    The page opens on the model as it was written. If `passes` is true, which by default it is
    unless the graph is very large, tabs follow for the passes of `gr.optimize(model, **options)`
    and for the plan.
    With `diff`, it shows the changes from `model` to that graph or file instead. With `inputs`, the
    graph is run, and the page has each node's time, live memory and values. `raw` shows only a
    file's own ONNX nodes.
    """
    name = Path(path).stem if path else "graph"
    subject = open_subject(model, name if diff is None else "before", raw=raw)
    other = None if diff is None else open_subject(diff, "after", raw=raw)
    return view_subjects(
        subject, other, None if path is None else Path(path), inputs, passes, options
    )


@_without_collection()
def view_subjects(
    subject: Subject,
    other: Subject | None,
    path: Path | None,
    inputs: Mapping[str, ArrayLike] | None,
    passes: bool | None,
    options: Mapping[str, Any],
) -> View:
    """`view`, for a caller that has opened the models already."""
    render = _picture_renderer(path) if path else None
    if (inputs is not None or passes) and (other or render):
        wanted = "passes" if inputs is None else "measurements on inputs"
        place = "a comparison" if other else "a picture; write an .html page"
        raise OptionError(f"{wanted} cannot be shown in {place}")
    if passes:
        subject.require_graph("optimise")
    # Not every kind of view uses the options, and a misspelt one must not pass unnoticed.
    unchecked = {name: value for name, value in options.items() if name != "kernels"}
    inspect.signature(api.optimize if inputs is None else api.compile).bind(subject, **unchecked)
    if render is not render_dot:
        require_graphviz()  # before the work
    if other:
        _warn_of_idle(options)
        result = _comparison(subject, other, options.get("sizes") or {})
    else:
        subject = subject.with_sizes(options.get("sizes"))
        steps = _steps(subject, inputs, False if render else passes, options)
        result = View(subject.name, steps, 0)
    if path:
        result.save(path)
    return result


def _steps(
    subject: Subject,
    inputs: Mapping[str, ArrayLike] | None,
    passes: bool | None,
    options: Mapping[str, Any],
) -> list[Step]:
    """Unless the passes were asked for, the model is shown even if they cannot be."""
    can_run = subject.graph is not None and not subject.is_raw
    is_large = subject.graph is not None and len(subject.graph.nodes) > _MOST_NODES_WITH_PASSES
    wanted = can_run and not is_large if passes is None else passes
    if inputs is not None:
        first, *others = story.measured_steps(subject, inputs, options, passes=wanted)
    elif wanted:
        try:
            first, *others = story.pipeline_steps(subject, options)
        except ShapeError as error:
            if passes:
                raise
            cause = "for that reason." if subject.notes else f"as {error.cause}; try --size NAME=N"
            remark = f"The passes are left out, {cause}"
            return [replace(story.model_step(subject), remarks=[*subject.notes, remark])]
    else:
        _warn_of_idle(options)
        first, others = story.model_step(subject), []
    if passes is None and can_run and is_large:
        first = replace(first, notes=[*first.notes, _PASSES_LEFT_OUT])
    return [first, *others]


def _warn_of_idle(options: Mapping[str, Any]) -> None:
    for name, default in _PASS_OPTIONS.items():
        if options.get(name, default) != default:
            cause = "this view shows neither passes nor a run"
            warnings.warn(f"the option {name!r} has no effect: {cause}", stacklevel=2)


def _comparison(before: Subject, after: Subject, sizes: Mapping[str, int]) -> View:
    def sized(side: Subject, other: Subject) -> Subject:
        foreign = set(other.size_names) - set(side.size_names)
        return side.with_sizes({k: size for k, size in sizes.items() if k not in foreign})

    before, after = sized(before, after), sized(after, before)
    if before.name == after.name:
        before, after = (
            replace(before, name=f"{before.name} (before)"),
            replace(after, name=f"{after.name} (after)"),
        )
    return View(f"{before.name} → {after.name}", story.comparison_steps(before, after), 1)


def _picture_renderer(path: Path) -> Callable[..., str] | None:
    """None for a page."""
    suffix = path.suffix.lower()
    if suffix not in _PICTURES and suffix not in _PAGES:
        raise FileError(
            f"cannot write a view to {path}", hint="end its name in .html, .svg or .dot"
        )
    return _PICTURES.get(suffix)
