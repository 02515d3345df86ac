"""Runs and trains graphs on onnxruntime."""

from gradir.passes.plan import Plan
from gradir.runtime.checkpoints import load_checkpoint, save_checkpoint
from gradir.runtime.datasets import Dataset
from gradir.runtime.evaluation import evaluate
from gradir.runtime.loading import CudaOptions
from gradir.runtime.metrics import Metric
from gradir.runtime.profiling import Profile, profile
from gradir.runtime.progress import Progress
from gradir.runtime.session import Session
from gradir.runtime.sharding import ShardedSession
from gradir.runtime.training import train

__all__ = [
    "CudaOptions",
    "Dataset",
    "Metric",
    "Plan",
    "Profile",
    "Progress",
    "Session",
    "ShardedSession",
    "evaluate",
    "load_checkpoint",
    "profile",
    "save_checkpoint",
    "train",
]
