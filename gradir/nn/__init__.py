"""Neural-network functions with TensorFlow's names and arguments, and layers over them."""

from gradir.nn.activations import log_softmax, relu, softmax
from gradir.nn.blocks import batch_to_space, space_to_batch
from gradir.nn.convolution import atrous_conv2d, conv2d
from gradir.nn.layers import BatchNorm, Conv2d, Dense
from gradir.nn.losses import sparse_softmax_cross_entropy_with_logits

__all__ = [
    "BatchNorm",
    "Conv2d",
    "Dense",
    "atrous_conv2d",
    "batch_to_space",
    "conv2d",
    "log_softmax",
    "relu",
    "softmax",
    "space_to_batch",
    "sparse_softmax_cross_entropy_with_logits",
]
