import numpy as np

import gradir as gr
from gradir import nn
from gradir.ir.dims import substitute
from gradir.ops.convolution import Convolution
from gradir.ops.looping import scan
from gradir.passes.flops import count_flops, node_flops


def test_a_dense_layer_counts_its_product_bias_and_activation():
    x = gr.input("x", ("batch", 3))
    graph = gr.Graph({"y": nn.relu(x @ gr.parameter("w", np.ones((3, 5))) + 1).reshape(-1)})
    assert substitute(count_flops(graph.nodes), {"batch": 7}) == 7 * (2 * 3 * 5 + 5 + 5)


def test_each_gradient_of_a_convolution_costs_what_the_convolution_does():
    x, w = gr.input("x", (2, 7, 9, 3)), gr.parameter("w", np.ones((3, 2, 3, 5)))
    y = nn.conv2d(x, w, 2, "VALID")
    dx, dw = gr.gradients(y * y, [x, w])
    nodes = [n for n in gr.Graph({"dx": dx, "dw": dw}).nodes if isinstance(n.op, Convolution)]
    assert [node_flops(node) for node in nodes] == [2 * (2 * 3 * 4 * 5) * (3 * 2 * 3)] * 3


def test_a_scan_counts_its_body_once_for_each_step():
    last, _ = scan(lambda h, x: (h * x, h), gr.input("h", (3,)), gr.input("xs", (11, 3)))
    assert count_flops(gr.Graph({"last": last}).nodes) == 11 * 3
