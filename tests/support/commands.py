"""Runs the command line in this process, in an empty folder."""

from dataclasses import dataclass

import pytest

from gradir.tools.commands import main


@dataclass
class Result:
    status: int
    out: str
    err: str


class CommandLine:
    def __init__(self, capture, folder):
        self._capture, self._folder = capture, folder

    def attempt(self, line):
        """`line` is split at spaces."""
        self._capture.readouterr()
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return Result(status, *self._capture.readouterr())

    def __call__(self, line):
        result = self.attempt(line)
        assert result.status == 0, result.err
        return result

    def refuses(self, line, status=1):
        """The message. No file may appear or change."""
        before = self._files()
        result = self.attempt(line)
        assert result.status == status, result.err
        assert result.err.count("error:") == 1 and "Traceback" not in result.err
        assert self._files() == before
        return result.err

    def _files(self):
        return {path: path.is_file() and path.read_bytes() for path in self._folder.rglob("*")}


@pytest.fixture(name="gradir")
def command_line(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandLine(capfd, tmp_path)


def last_means(result):
    """What `train` printed for its last epoch."""
    words = [line for line in result.err.splitlines() if line.startswith("epoch ")][-1].split()
    return dict(zip(words[2::2], map(float, words[3::2]), strict=True))
