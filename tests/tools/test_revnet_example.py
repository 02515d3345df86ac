import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_short_run_trains_and_draws_the_chart(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    options = ["--epochs", "1", "--images", "4", "--held-out", "4", "--units", "1"]
    runpy.run_path(str(EXAMPLES / "revnet_mnist.py"))["main"]([*options, "--out", str(tmp_path)])
    output = capsys.readouterr().out
    assert "Accuracy on 4 held-out images" in output
    peaks = {mode: int(size) for mode, size in re.findall(r"(\w+): (\d+) MiB", output)}
    assert peaks["reversible"] < peaks["store"]
    assert (tmp_path / "revnet_memory.png").read_bytes().startswith(b"\x89PNG")
