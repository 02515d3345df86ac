"""Turns an ONNX model into a graph."""

from gradir.onnx.importer import converters
from gradir.onnx.importer.model import import_model

__all__ = ["converters", "import_model"]
