"""Runs graphs on onnxruntime."""

from gradir.runtime.session import Session

__all__ = ["Session"]
