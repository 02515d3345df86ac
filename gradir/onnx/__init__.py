"""The border to ONNX. Outside it, only the viewer and the profiler look into protobuf messages."""

from gradir.onnx.export import Export, export
from gradir.onnx.importer import import_model
from gradir.onnx.opaque import Opaque
from gradir.onnx.reading import read_model
from gradir.onnx.saving import save
