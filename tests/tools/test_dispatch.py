import sys

import pytest

from gradir.extras import require_extra
from gradir.tools.commands import doctor
from gradir.tools.commands.dispatch import COMMANDS


def test_doctor_tries_the_devices(gradir):
    result = gradir("doctor")
    assert "cpu   works" in result.out and "cuda  " in result.out and not result.err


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
