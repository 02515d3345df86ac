import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = ModuleType("documentation")
    monkeypatch.setitem(sys.modules, script.__name__, script)  # dataclasses look it up
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for the traceback
        exec(compile(lines_above + block[1], page, "exec"), vars(script))


@each_page
def test_the_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    text = README.read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text] == []


def test_the_readmes_commands_work_on_what_its_example_wrote(gradir, tmp_path, monkeypatch):
    test_the_python_blocks_run(README, tmp_path, monkeypatch)
    lines = re.findall(r"^gradir ([a-z-]+ model\.onnx[^#\n]*)", README.read_text("utf-8"), re.M)
    for line in lines:
        gradir(line)
    assert {"saliency.onnx", "tuned.onnx", "model.html"} <= {f.name for f in tmp_path.iterdir()}
