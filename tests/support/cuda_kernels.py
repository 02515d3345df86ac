"""What onnxruntime 1.32 registers for CUDA at opset 21, for the ops and types that matter here."""

import onnx

# "float" stands for float16, float32 and float64.
_OPS_BY_TYPES = {
    "float int32 int64 uint32 uint64": (
        "Abs Add CumSum Div Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Sign Sub"
    ),
    "bool": ("And Not Or Xor"),
    "float": (
        "ArgMax ArgMin AveragePool Ceil Conv ConvTranspose Cos Einsum Elu Erf Exp Floor Gelu Gemm "
        "HardSigmoid HardSwish IsInf IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax MatMul "
        "MaxPool Reciprocal ReduceSumSquare Relu Round Sigmoid Sin Softmax Softplus Sqrt Sum Tanh"
    ),
    "uint32 uint64": ("BitShift"),
    "int32 int64 uint32 uint64": ("BitwiseAnd BitwiseOr BitwiseXor"),
    "float bool int32 int64 uint32 uint64": (
        "Cast Concat ConstantOfShape Equal Expand Gather GatherElements Identity If Loop Reshape "
        "Scan ScatterElements Shape Slice Split Squeeze Transpose Unsqueeze"
    ),
    "int8 uint8": ("Cast Gather Reshape Shape Slice Sub"),
    "float int64 uint64": ("Clip"),
    "float int32 int64": ("Neg Pow ReduceMax ReduceMin ReduceSum Tile TopK Where"),
    "float bool": ("Pad"),
    "float32 float64 int32 int64": ("Range"),
    "bfloat16": (
        "Abs Add ArgMax ArgMin Cast Concat ConstantOfShape Div Erf Exp Expand Gather "
        "GatherElements Gelu Gemm Identity If IsInf IsNaN LayerNormalization Loop MatMul Max Min "
        "Mod Mul Neg Pad Pow ReduceMean ReduceSum Relu Reshape Scan ScatterElements Shape Sigmoid "
        "Sign Slice Softmax Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where"
    ),
    "float int32": ("ReduceMean ReduceProd Resize"),
}
KERNELS = {
    (op, dtype)
    for types, names in _OPS_BY_TYPES.items()
    for op in names.split()
    for kind in types.split()
    for dtype in (["float16", "float32", "float64"] if kind == "float" else [kind])
}


def kernels_needed(model):
    """The op and the element type of every node, those of bodies included."""
    graphs, types, needed = (
        [onnx.shape_inference.infer_shapes(model, strict_mode=True).graph],
        {},
        set(),
    )
    for graph in graphs:
        values = [*graph.input, *graph.value_info, *graph.output]
        types |= {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        for node in graph.node:
            by_result = node.op_type in ("Where", "ConstantOfShape", "If", "Loop", "Scan")
            code = types[node.output[0] if by_result else node.input[0]]
            needed.add((node.op_type, onnx.helper.tensor_dtype_to_np_dtype(code).name))
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return needed
