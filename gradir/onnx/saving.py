"""Writes a graph to the disk."""

from __future__ import annotations

from pathlib import Path

import safetensors

from gradir.files import Content, PathLike, require_writable, write_atomically
from gradir.ir import BFLOAT16, CPU, DTypeError, Graph, Target
from gradir.ir.errors import FileError
from gradir.ir.leaves import mapped_files
from gradir.ir.mapped import require_unchanged
from gradir.ir.traversal import nested_nodes
from gradir.onnx import conventions
from gradir.onnx.declarations import Declarations
from gradir.onnx.export import export
from gradir.onnx.serializing import Stubs, serialize
from gradir.ops.convolution import Convolution
from gradir.tensor_files import safetensors_writer


def save(
    graph: Graph, path: PathLike, target: Target = CPU, declarations: Declarations | None = None
) -> None:
    """Write the model, and beside it the initial value of any state that it changes."""
    path = Path(path)
    if not path.name or path == conventions.state_path(path):
        raise FileError(f"cannot write a model to {path}", hint="name it like model.onnx")
    require_writable(path)
    _refuse_bfloat16_convolutions(graph)
    require_unchanged(mapped_files(graph.nodes))
    stubs = Stubs()
    model = export(graph, target, stubs=stubs).model
    contents: dict[Path, Content] = {}
    if graph.updates:
        require_own_state(path)
        state = {name: graph.state[name] for name in graph.updates}
        metadata = {conventions.FORMAT_KEY: str(conventions.FORMAT_VERSION)}
        contents[conventions.state_path(path)] = safetensors_writer(state, metadata)
    if declarations:
        declarations.add_to(model)
    write_atomically(contents | serialize(model, path, stubs))


def require_own_state(model: Path) -> None:
    """The user did not name the state's file, so it is replaced only if it is an earlier step's."""
    path = conventions.state_path(model)
    require_writable(path)
    if path.exists() and not _is_state_file(path):
        cause = f"the initial state would overwrite {path}, which gradir did not write for a step"
        raise FileError(cause, hint="give the model another name, or move that file")


def _is_state_file(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return conventions.FORMAT_KEY in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def _refuse_bfloat16_convolutions(graph: Graph) -> None:
    """Between casts they would be slower than in float32, which nobody would want in a file."""
    for node in nested_nodes(graph.nodes):
        if isinstance(node.op, Convolution) and node.outputs[0].dtype == BFLOAT16:
            raise DTypeError(
                f"cannot save a bfloat16 convolution: ONNX has none at opset {conventions.OPSET}",
                hint='save it with precision="float16", or run it in a session',
                origin=node.origin,
            )
