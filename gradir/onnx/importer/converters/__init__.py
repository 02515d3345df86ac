"""The converters, a file for each family of ops. Importing one enters it in the table."""

from gradir.onnx.importer.converters import (  # noqa: F401
    activations,
    control,
    convolution,
    elementwise,
    gathers,
    noise,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    slicing,
)
