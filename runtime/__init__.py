"""Runs graphs on onnxruntime."""

from gradir.runtime.devices import CudaOptions
from gradir.runtime.profiling import Profile, profile
from gradir.runtime.session import Session

__all__ = ["CudaOptions", "Profile", "Session", "profile"]
