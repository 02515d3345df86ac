import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "poisson.py"


def test_a_small_network_solves_the_equation_within_one_percent(tmp_path):
    plot = tmp_path / "poisson.png"
    options = ["--steps", "500", "--widths", "24", "24", "--batch-size", "128"]
    assert runpy.run_path(str(EXAMPLE))["main"]([*options, "--output", str(plot)]) < 0.01
    assert plot.read_bytes().startswith(b"\x89PNG")
