"""Builds and loads stand-ins for the NVIDIA libraries that onnxruntime's CUDA provider needs.

Every function reports success and does nothing, until `answer` gives it a body in Python.
"""

import atexit
import ctypes
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
DRIVER, CUDNN = "libcuda.so.1", "libcudnn.so.9"
_OWN_CALLS = """cuInit cuDeviceGet cuDeviceGetCount cuDevicePrimaryCtxRetain cuCtxPushCurrent_v2
    cuCtxPopCurrent_v2 cuMemGetInfo_v2"""
_STUB = """long (*body_of_{0})(long, long, long, long, long, long);
long {0}(long a, long b, long c, long d, long e, long f) {{
  return body_of_{0} ? body_of_{0}(a, b, c, d, e, f) : 0;
}}
"""
_Body = ctypes.CFUNCTYPE(*[ctypes.c_long] * 7)


def problem():
    """Why the stubs cannot be used here, or None."""
    if sys.platform != "linux" or not PROVIDER.is_file():
        return "needs the Linux wheel of onnxruntime-gpu, and this onnxruntime is CPU-only"
    missing = [tool for tool in ("gcc", "readelf") if not shutil.which(tool)]
    return f"needs {' and '.join(missing)}" if missing else None


class Libraries:
    """Once loaded, they are found by their names before any real library is."""

    def __init__(self, folder):
        self._homes, self._bodies = {}, []
        for name, functions in _imports().items():
            link = f"-Wl,-soname,{name},--default-symver"  # NVIDIA's symbol versions are sonames
            command = ["gcc", "-shared", "-fPIC", link, "-o", Path(folder, name), "-xc", "-"]
            source = "".join(map(_STUB.format, sorted(functions)))
            subprocess.run(command, input=source, text=True, check=True)
            self._homes |= dict.fromkeys(functions, ctypes.CDLL(Path(folder, name)))

    def answer(self, function, body):
        """`body` takes the first of the arguments, as integers. It returns a status, or None."""
        count = body.__code__.co_argcount - hasattr(body, "__self__")
        self._bodies.append(_Body(lambda *arguments: body(*arguments[:count]) or 0))
        slot = ctypes.c_void_p.in_dll(self._homes[function], f"body_of_{function}")
        slot.value = ctypes.cast(self._bodies[-1], ctypes.c_void_p).value
        atexit.register(setattr, slot, "value", None)  # the provider outlives the interpreter


def _imports():
    """The functions that the provider or gradir takes from each library."""
    listing = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", PROVIDER], text=True)
    functions = defaultdict(set, {name: set() for name in re.findall(r"\[(libcu\S+)\]", listing)})
    for function, library in re.findall(r"UND (_*cu\w+)(?:@(\S+))?", listing):
        functions[library or DRIVER].add(function)
    functions[DRIVER].update(_OWN_CALLS.split())
    # cuDNN is opened at run time, so its functions appear only as strings.
    strings = re.findall(rb"(cudnn[A-Z]\w+)\x00", PROVIDER.read_bytes())
    functions[CUDNN].update(map(bytes.decode, strings))
    return functions
