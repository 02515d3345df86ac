"""How many layers of a 24-layer sigmoid network get a float16 gradient within 2% of float64."""

import gradir as gr
from benchmarks import harness
from gradir.passes import AdaptiveScale
from tests.support.sigmoid_network import FEEDS, errors, float16_graph

SETTINGS = {
    "unscaled": ["none"],
    "best static power of two": [2.0**exponent for exponent in range(16, 28)],
    "`approx_range`": [AdaptiveScale()],
    "`approx_range`, `u_min=6e-8`": [AdaptiveScale(u_min=6e-8)],
    "`element_wise_range`": [AdaptiveScale(method="element_wise_range")],
    "`abs_range`": [AdaptiveScale(method="abs_range")],
    "`fixed`, `scale=1024`, `factor=4`": [AdaptiveScale(1024, method="fixed", factor=4)],
    "`fixed`, `scale=1024`, `factor=2`": [AdaptiveScale(1024, method="fixed", factor=2)],
}


def best(loss_scales, has_skips):
    graphs = (float16_graph(loss_scale, has_skips) for loss_scale in loss_scales)
    runs = (errors(gr.compile(graph, threads=1).run(FEEDS), has_skips) for graph in graphs)
    found = max(runs, key=lambda by_layer: (by_layer < 0.02).sum())
    good = (found < 0.02).sum()
    return f"{good}, the worst at {found.max():.2%}" if good == len(found) else str(good)


if __name__ == "__main__":
    rows = [[name, best(scales, False), best(scales, True)] for name, scales in SETTINGS.items()]
    harness.print_markdown(["Loss scale", "Layers within 2%", "With skip connections"], rows)
