"""A seeded sample of onnx's own node cases. `python -m tests.support.node_cases` runs them all."""

import random

import numpy as np

from tests.support import node_cases


def test_a_sample_is_right_or_refused_and_so_are_its_gradients(tmp_path):
    sample = random.Random(0).sample(sorted(node_cases.candidates(), key=lambda c: c.name), 120)
    outcomes, verdicts = {}, {}
    with np.errstate(all="ignore"):
        for case in filter(None, map(node_cases.prepare, sample)):
            outcomes[case.name], graph = node_cases.run(case, tmp_path)
            if outcomes[case.name] == "right":
                verdicts[case.name] = node_cases.check_gradient(case, graph, tmp_path)
    assert not [name for name, outcome in outcomes.items() if outcome == "wrong"]
    assert not [name for name, verdict in verdicts.items() if verdict == "differs"]
    assert len(verdicts) > 0.8 * len(outcomes)
    assert list(verdicts.values()).count("matches") > 0.5 * len(outcomes)
