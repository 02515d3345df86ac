"""The cache on disk."""

import os
import shlex
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradir as gr
from gradir.runtime import cache, compiler
from gradir.runtime.cache import cache_folder, cached
from gradir.runtime.compiler import Compiler
from tests.support.compilers import script
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("error::gradir.FallbackWarning")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(key, fresh):
    """`fresh` comes back only if the cache has nothing for the key."""
    return cached("things", key, lambda: fresh)


def test_the_suite_keeps_out_of_the_users_cache():
    assert cache_folder().name.startswith("gradir-tests-")


def test_the_environment_chooses_the_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.setenv("GRADIR_CACHE", "~/mine")
    assert cache_folder() == Path("/home/ada/mine")
    monkeypatch.delenv("GRADIR_CACHE")
    assert cache_folder() == Path("/caches/gradir")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path("/home/ada/.cache/gradir")


def test_only_the_user_can_enter_it_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        assert (fetch(b"a", b"first"), fetch(b"a", b"second")) == (b"first", b"first")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "things")] == [
        0o700
    ] * 2


@pytest.mark.parametrize("exposure", ["group", "world", "owner"])
def test_a_folder_that_others_can_write_is_not_read(folder, monkeypatch, exposure):
    fetch(b"a", b"planted")
    if exposure == "owner":
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder / "things").chmod(0o770 if exposure == "group" else 0o707)
    with pytest.warns(gr.FallbackWarning, match="other users can write to it"):
        assert fetch(b"a", b"own") == b"own"


def test_a_folder_that_cannot_be_made_is_reported_once(folder):
    folder.write_text("a file")
    with pytest.warns(gr.FallbackWarning, match="not caching .* set GRADIR_CACHE") as caught:
        assert (fetch(b"a", b"first"), fetch(b"a", b"second")) == (b"first", b"second")
    assert len(caught) == 1


def test_a_read_only_folder_still_serves_what_it_holds(folder, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    fetch(b"a", b"old")
    monkeypatch.setattr(os, "access", lambda *arguments: False)  # root may write anywhere
    monkeypatch.setattr(os, "utime", refuse)
    assert fetch(b"a", b"new") == b"old"
    with pytest.warns(gr.FallbackWarning, match="read-only"):
        assert fetch(b"b", b"new") == b"new"


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:32],
        lambda own, other: own[:-1],
        lambda own, other: own[:-1] + b"?",
        lambda own, other: bytes(range(256)),
        lambda own, other: other,
    ],
    ids=["empty", "digest only", "truncated", "one byte", "garbage", "another key's"],
)
def test_a_damaged_entry_is_made_again_and_mended(folder, damage):
    fetch(b"a", b"first")
    (own,) = (folder / "things").iterdir()
    fetch(b"b", b"other")
    (other,) = set((folder / "things").iterdir()) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert (fetch(b"a", b"second"), fetch(b"a", b"third")) == (b"second", b"second")


def test_an_interrupted_write_leaves_no_entry(folder, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fetch(b"a", b"first")
    assert list((folder / "things").iterdir()) == []


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    (folder / "things" / "a stray folder").mkdir(parents=True)
    (folder / "things").chmod(0o700)
    for key in [b"a", b"b", b"c", b"a", b"d"]:
        for path in (folder / "things").iterdir():  # the clock may be too coarse to order them
            os.utime(path, (0, path.stat().st_mtime - 10))
        fetch(key, key * 1000)
    assert [fetch(key, b"") for key in (b"a", b"c", b"d", b"b")] == [
        *(key * 1000 for key in (b"a", b"c", b"d")),
        b"",
    ]


def test_trimming_spares_a_draft_unless_it_was_abandoned(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    fetch(b"a", b"")
    for name in (".fresh.tmp", ".abandoned.tmp"):
        (folder / "things" / name).write_text("half")
    os.utime(folder / "things" / ".abandoned.tmp", (0, 0))
    fetch(b"b", b"")
    assert os.listdir(folder / "things") == [".fresh.tmp"]


def test_source_flags_compiler_and_processor_each_make_a_new_entry(folder, tmp_path, monkeypatch):
    log, version = tmp_path / "log", tmp_path / "version"
    text = f"""case "$*" in *--version) exec cat {shlex.quote(str(version))};; esac
               echo >> {shlex.quote(str(log))}; exec cc "$@" """
    command = script(tmp_path / "compiler", text)
    version.write_text("1.0")

    def compilations(command=command, value=1):
        """In a process that has just started."""
        compiler._version.cache_clear(), log.write_text("")
        library = Compiler(command).load(f"int f(void) {{ return {value}; }}")
        assert library.symbols.f() == value
        return len(log.read_text())

    assert (compilations(), compilations()) == (1, 0)
    assert compilations(value=2) == compilations(f"{command} -DX") == 1
    version.write_text("2.0")
    assert compilations() == 1
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-DY"))
    assert compilations() == 1
    monkeypatch.setattr(compiler, "processor", lambda: "another")
    assert (compilations(), compilations()) == (1, 0)


CHURNING = """
import random, warnings
from gradir.runtime import cache
warnings.simplefilter("error")
cache.MOST_BYTES = 200_000
for number in random.Random(0).choices(range(8), k=100):
    content = bytes([number]) * 50_000
    assert cache.cached("things", bytes([number]), lambda: content) == content
"""
TRAINING = """
import hashlib, gradir as gr
from tests.support.networks import image_batch, image_step
session = gr.compile(image_step(), device="cpu", kernels="generated", threads=1)
session.run(image_batch(3)), session.run(image_batch(3, seed=1))
print(hashlib.sha256(b"".join(x.tobytes() for x in session.state.values())).hexdigest())
"""


def outputs_of(program, processes, cwd):
    with ThreadPoolExecutor(processes) as pool:
        runs = list(pool.map(lambda _: run_python("-c", program, cwd=cwd), range(processes)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * processes
    return [run.stdout for run in runs]


def test_processes_write_read_and_trim_at_once(folder, tmp_path):
    outputs_of(CHURNING, 3, tmp_path)
    assert 0 < sum(path.stat().st_size for path in (folder / "things").iterdir()) <= 200_000


def test_results_are_bit_equal_from_a_cold_a_warm_and_a_damaged_cache(folder, tmp_path):
    def files():
        return {path: path.stat().st_ino for path in (folder / "kernels").iterdir()}

    cold, written = outputs_of(TRAINING, 2, tmp_path), files()
    warm = outputs_of(TRAINING, 1, tmp_path)
    assert written and files() == written
    for path in written:
        path.write_bytes(path.read_bytes()[:2000])
    assert len({*cold, *warm, *outputs_of(TRAINING, 1, tmp_path)}) == 1
