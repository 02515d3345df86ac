import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUBPACKAGES = ["passes", "runtime", "tools"]


def test_the_wheel_holds_every_file_even_from_a_clone_without_symlinks(tmp_path):
    clone, ignored = tmp_path / "clone", shutil.ignore_patterns("__pycache__", ".*", *SUBPACKAGES)
    expected = set()
    for folder in ["gradir", *SUBPACKAGES]:
        copy = shutil.copytree(ROOT / folder, clone / folder, ignore=ignored)
        files = [path.relative_to(clone).as_posix() for path in copy.rglob("*") if path.is_file()]
        expected |= {file if folder == "gradir" else f"gradir/{file}" for file in files}
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, clone)
    for name in SUBPACKAGES:  # what git checks out in place of a link
        (clone / "gradir" / name).write_text(f"../{name}")

    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    built = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    c_files = ["bridge.c", "cpu/multiply.c", "cpu/prelude.h"]
    assert {f"gradir/runtime/{name}" for name in c_files} <= expected
