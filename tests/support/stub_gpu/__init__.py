"""Runs tests on onnxruntime's real CUDA provider, over stub libraries and so without a GPU.

The stubs must be loaded before the provider is, so the tests run in a process of their own.
"""

import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from tempfile import TemporaryDirectory

import pytest

from tests.support.stub_gpu import libraries
from tests.support.stub_gpu.device import StubGpu


def on_stub_gpu(test):
    """The test's first two parameters are a `StubGpu` and a `pytest.MonkeyPatch`."""

    @functools.wraps(test)
    def send(**arguments):
        if problem := libraries.problem():
            pytest.skip(problem)
        try:
            _worker().submit(_run, test.__module__, test.__name__, arguments).result(timeout=300)
        except BrokenExecutor:
            _worker.cache_clear()
            raise

    send.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][2:])
    return send


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def _gpu():
    faulthandler.enable()
    with TemporaryDirectory() as folder:
        return StubGpu(libraries.Libraries(folder))


def _run(module, name, arguments):
    gpu = _gpu()
    gc.collect()
    gpu.reset()
    with pytest.MonkeyPatch.context() as patch:
        try:
            getattr(importlib.import_module(module), name).__wrapped__(gpu, patch, **arguments)
        except pytest.fail.Exception as failure:  # it cannot be pickled
            raise AssertionError(str(failure)) from failure
