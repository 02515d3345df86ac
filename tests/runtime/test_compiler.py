"""The three modes of kernels=, with compilers that work and with ones that do not."""

import os
import shutil
import tempfile
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.runtime import compiler, planning
from gradir.runtime.compiler import Compiler
from tests.support.compilers import X, assert_steps_rightly, failing_on_kernels, script, small_step
from tests.support.processes import run_python

BROKEN = {
    "false": (lambda path: "false", "'false' fails: exit status 1"),
    "true": (lambda path: "true", "'true' makes no library"),
    "missing": (str, "cannot start: No such file"),
    "open quote": (lambda path: "cc '-O1", "cannot start: No closing quotation"),
    "bad flag": (lambda path: "cc --no-such-flag", "fails: .*no-such-flag"),
    "garbage": (
        lambda path: script(path, 'for a; do case "$a" in *.so) echo x > "$a";; esac; done'),
        "compiled code cannot be loaded",
    ),
    "fails later": (failing_on_kernels, "fails: kernels.c:1:1: error: out of registers"),
}


@pytest.fixture(autouse=True)
def nothing_said_yet():
    planning._warn_once.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", gr.FallbackWarning)
        yield


@pytest.fixture(params=BROKEN)
def cause(request, tmp_path, monkeypatch):
    """Breaks the compiler, and gives a pattern of what the user must be told."""
    command, pattern = BROKEN[request.param]
    monkeypatch.setenv("CC", command(tmp_path / "compiler"))
    return pattern


def compiled(kernels="auto"):
    return gr.compile(small_step(), device="cpu", kernels=kernels)


def test_auto_says_why_once_and_gives_right_results(cause):
    with pytest.warns(gr.FallbackWarning, match=f"portable kernels.*{cause}") as caught:
        for session in (compiled(), compiled()):
            assert_steps_rightly(session)
            session.run({"x": np.tile(X, (2, 1))})
        assert gr.runtime.profile(compiled(), {"x": X}, runs=1).total > 0
    assert len(caught) == 1
    plan = session.plan({"batch": len(X)})
    assert plan.kernels == "portable" and plan.fallbacks[0].reason in str(caught[0].message)


def test_generated_raises_one_error_and_leaves_the_state(cause):
    session = compiled("generated")
    before = session.state
    with pytest.raises(gr.DeviceError, match=f"cannot generate kernels: .*{cause}") as raised:
        session.run({"x": X})
    assert raised.value.__context__ is None and "kernels='portable'" in str(raised.value)
    np.testing.assert_array_equal(session.state["w"], before["w"])


def test_portable_never_starts_the_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", script(tmp_path / "compiler", "touch started; exit 1"))
    assert_steps_rightly(compiled("portable"))
    assert gr.plan(small_step(), device="cpu", kernels="portable").fallbacks == ()
    assert not (tmp_path / "started").exists()


def test_a_plan_names_the_missing_compiler(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.warns(gr.FallbackWarning):
        plan = gr.plan(small_step(), device="cpu", sizes={"batch": len(X)})
    last = "fallback: generated kernels: the C compiler 'false' fails: exit status 1"
    assert plan.kernels == "portable" and str(plan).splitlines()[-1] == last
    with pytest.raises(gr.DeviceError, match="'false' fails"):
        gr.plan(small_step(), device="cpu", kernels="generated")


@pytest.mark.parametrize("command", ["", " cc -O1 -DNOTE='two words' ", "'{}/my tools/cc' -g0"])
def test_the_command_may_have_arguments_and_quotes(tmp_path, monkeypatch, command):
    (tmp_path / "my tools").mkdir()
    script(tmp_path / "my tools" / "cc", f'exec {shutil.which("cc")} "$@"')
    monkeypatch.setenv("CC", command.format(tmp_path))
    session = compiled()
    assert_steps_rightly(session)
    assert session.plan({"batch": len(X)}).kernels == "generated"


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    """An empty one, and a compiler that has loaded nothing yet."""
    monkeypatch.setenv("CC", script(tmp_path / "compiler", 'exec cc "$@"'))
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_no_temporary_file_outlives_compiling(temporary_folder):
    session = compiled("generated")
    assert_steps_rightly(session)
    assert list(temporary_folder.iterdir()) == []


def test_a_temporary_folder_that_is_gone_is_named_as_the_cause(temporary_folder):
    temporary_folder.rmdir()
    with pytest.warns(gr.FallbackWarning, match="temporary files cannot be written"):
        assert_steps_rightly(compiled())


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="only Linux reports the flag")
def test_a_folder_mounted_noexec_is_named_as_the_cause(temporary_folder, monkeypatch):
    def refuse(path):
        raise OSError(f"{path}: failed to map segment from shared object")

    monkeypatch.setattr(compiler, "ctypes", SimpleNamespace(CDLL=refuse))
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.warns(gr.FallbackWarning, match="temporary is mounted noexec; set TMPDIR"):
        assert_steps_rightly(compiled())


FORKING = """
import atexit, os
import gradir as gr
from tests.support.compilers import X, assert_steps_rightly, small_step

def compiled():
    return gr.compile(small_step(), device="cpu", kernels="generated", threads=1)

inherited = compiled()
assert_steps_rightly(inherited)
if not (child := os.fork()):
    inherited.run({"x": X}), inherited.run({"x": X[:5]})
    assert_steps_rightly(compiled())
    atexit._run_exitfuncs()
    os._exit(0)  # onnxruntime's own teardown hangs in a forked child
assert os.waitpid(child, 0)[1] == 0
inherited.run({"x": X[:7]})
assert_steps_rightly(compiled())
"""


def test_a_forked_child_compiles_and_its_exit_leaves_the_parent_working(tmp_path):
    done = run_python("-c", FORKING, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_no_name_or_scope_enters_the_source(monkeypatch):
    sources, load = [], Compiler.load
    monkeypatch.setattr(Compiler, "load", lambda self, s: sources.append(s) or load(self, s))

    def sources_with(name):
        sources.clear()
        images = gr.input(f"{name} images", (f"{name}_batch", 6, 6, 8))
        labels = gr.input(f"{name} labels", (f"{name}_batch",), "int64")
        with gr.scope(name):
            y = nn.Conv2d(f"{name} conv", 8, 8, 3)(images)
            y.name = f"{name} features"
            y = nn.BatchNorm(f"{name} norm", 8)(y, training=True)
        loss = nn.cross_entropy(labels, y.mean((1, 2)))
        step = gr.training_step(gr.Graph({"loss": loss, f"{name} output": y}), optim.Adam())
        feeds = {images.op.name: np.ones((2, 6, 6, 8)), labels.op.name: [0, 1]}
        gr.compile(step, device="cpu", kernels="generated").run(feeds)
        return sorted(sources)

    plain = sources_with("zebra")
    assert any("kernel_" in source for source in plain)
    assert not any(word in source for source in plain for word in ("zebra", "test_compiler"))
    assert sources_with('"; */ #error 重み') == plain
