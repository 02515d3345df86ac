"""Puts the drawings, the script and the style into one HTML file."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import Any

from gradir.tools.viewer.captions import printable
from gradir.tools.viewer.drawing import draw
from gradir.tools.viewer.plans import GeneratedKernel
from gradir.tools.viewer.scene import Kind, Scene

_LARGEST_PLAIN_DATA = 200_000
_STYLE_SHEETS = ("page.css", "panel.css", "picture.css", "narrow.css")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


@dataclass(frozen=True)
class Step:
    """One tab of the page. A pass that changed nothing has no scene."""

    name: str
    scene: Scene | None
    notes: Sequence[str] = ()
    remarks: Sequence[str] = ()
    """Notes that matter even to someone who does not open the page."""
    kernels: Sequence[GeneratedKernel] = ()

    @property
    def changes(self) -> dict[str, int]:
        vertices = self.scene.vertices if self.scene else []
        return Counter(v.change.value for v in vertices if v.change and v.kind is not Kind.CONSTANT)


def render_page(title: str, steps: Sequence[Step], start: int) -> str:
    """Each step's drawing is an element of its own, which is parsed when it is first shown."""
    tabs = [
        {
            "name": step.name,
            "notes": [*step.remarks, *step.notes],
            "changes": step.changes,
            "drawn": step.scene is not None,
        }
        for step in steps
    ]
    kernels = [kernel for step in steps for kernel in step.kernels]
    sources = {text: place for place, text in enumerate(dict.fromkeys(k.source for k in kernels))}
    listed = [kernel._asdict() | {"source": sources[kernel.source]} for kernel in kernels]
    verdict = "".join(step.scene.verdict for step in steps if step.scene)
    contents = {
        "title": title,
        "steps": tabs,
        "start": start,
        "kernels": listed,
        "verdict": verdict,
    }
    data = [_data_element("contents", contents), _data_element("sources", list(sources))]
    data += [_data_element(f"step-{i}", draw(s.scene)) for i, s in enumerate(steps) if s.scene]
    script = _bundle("main.js", set())
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style="".join(map(_asset, _STYLE_SHEETS)),
        data="\n".join(data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _data_element(name: str, value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False)
    if len(text) > _LARGEST_PLAIN_DATA:
        media_type, text = (
            "application/zlib",
            base64.b64encode(zlib.compress(text.encode())).decode(),
        )
    else:
        media_type, text = "application/json", text.replace("<", "\\u003c")
    return f'<script type="{media_type}" id="{name}">{text}</script>'


def _bundle(module: str, included: set[str]) -> str:
    """A module after those that it imports. They then share one scope, so their names differ."""
    if module in included:
        return ""
    included.add(module)
    source = _asset(module)
    needed = "".join(_bundle(name, included) for name in _IMPORT.findall(source))
    return needed + re.sub("^export ", "", _IMPORT.sub("", source), flags=re.MULTILINE)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
