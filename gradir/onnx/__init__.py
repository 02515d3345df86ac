"""The border to ONNX. Protobuf stays inside this package."""

from gradir.onnx.export import Export, export
from gradir.onnx.saving import save
