import re
import sys

import pytest

from gradir.extras import require_extra
from gradir.runtime.cache import cache_folder
from gradir.runtime.compiler import Compiler
from gradir.tools.commands import doctor
from gradir.tools.commands.dispatch import COMMANDS
from tests.support.compilers import script


def test_doctor_tries_the_devices(gradir):
    result = gradir("doctor")
    assert "cpu   works" in result.out and "cuda  " in result.out and not result.err
    kernels = result.out.partition("generated kernels\n")[2]
    assert Compiler.from_environment().version in kernels and str(cache_folder()) in kernels
    assert re.search("cpu +works", kernels)


def test_doctor_explains_a_missing_compiler_and_an_unusable_cache(gradir, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADIR_CACHE", "file/cache")
    monkeypatch.setenv("CC", "false")
    out = gradir("doctor").out
    assert "cpu   works" in out and "file/cache is not used: Not a directory" in out
    assert re.search("cpu +not used: the C compiler 'false' fails", out)


def test_doctor_notices_a_compiler_that_makes_wrong_code(gradir, monkeypatch, tmp_path):
    negating = "s/(name##v \\*)to = x/(name##v *)to = -x/; s/__builtin_memcpy(to, &x/x = -x, &/"
    edit = f"""for a; do case "$a" in *.c) sed -i.old '{negating}' "$a";; esac; done"""
    monkeypatch.setenv("CC", script(tmp_path / "cc", f'{edit}; exec cc "$@"'))
    result = gradir.attempt("doctor")
    assert result.status == 1 and "generated kernels fail on cpu" in result.err
    assert "a gradient came out as" in result.out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(gradir, command):
    assert gradir(f"{command} --help").out.startswith(f"usage: gradir {command}")


@pytest.mark.parametrize("line", ["", "gradient", "doctor --verbose"])
def test_bad_usage_has_status_2(gradir, line):
    assert "usage:" in gradir.refuses(line, status=2)


def test_doctor_notices_both_onnxruntime_wheels(gradir, monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", lambda name: "1.0")
    assert "both installed" in gradir.refuses("doctor")


def test_a_missing_extra_gives_the_command_that_installs_it(gradir, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    monkeypatch.setattr(doctor, "run", lambda args: require_extra("pygraphviz", "viz", "drawing"))
    message = gradir.refuses("doctor")
    assert "drawing needs pygraphviz, which is not installed" in message
    assert 'pip install ".[viz]"' in message
