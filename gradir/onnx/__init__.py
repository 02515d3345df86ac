"""The border to ONNX. Protobuf stays inside this package."""

from gradir.onnx.export import Export, export
from gradir.onnx.importer import import_model, load
from gradir.onnx.opaque import Opaque
from gradir.onnx.reading import read_model
from gradir.onnx.saving import save
