"""What needs no compiler and no network. scripts/platforms/install.sh does the real installs."""

import shutil
import tarfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from support import run_python

CHECKOUT = Path(__file__).parent.parent


@pytest.fixture
def unbuilt(tmp_path):
    """The package's sources, as in a fresh clone."""
    folder = tmp_path / "clone"
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(CHECKOUT / "fptrap", folder / "fptrap", ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


def test_unbuilt_checkout_says_in_one_line_what_to_run(unbuilt):
    done = run_python("-m", "fptrap", "--doctor", cwd=unbuilt)
    [line] = done.stderr.splitlines()
    assert done.returncode != 0
    assert "is not compiled for this Python: run `python -m pip install -e .`" in line


def test_build_for_another_python_counts_as_none(unbuilt):
    (unbuilt / "fptrap/_fenv.cpython-310-x86_64-linux-gnu.so").touch()
    done = run_python("-c", "import fptrap", cwd=unbuilt)
    assert "pip install -e ." in done.stderr.splitlines()[-1]


def test_sdist_holds_every_source_and_no_build_output(unbuilt):
    pytest.importorskip("Cython")
    pytest.importorskip("setuptools", "77")
    sources = {
        path.relative_to(unbuilt).as_posix() for path in unbuilt.rglob("*") if path.is_file()
    }
    (unbuilt / f"fptrap/_fenv{EXTENSION_SUFFIXES[0]}").touch()
    code = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    done = run_python("-c", code, cwd=unbuilt)
    assert done.returncode == 0, done.stderr
    with tarfile.open(next(unbuilt.glob("dist/*.tar.gz"))) as archive:
        packed = {each.name.partition("/")[2] for each in archive if each.isfile()}
    metadata = {name for name in packed if "egg-info" in name} | {"PKG-INFO", "setup.cfg"}
    assert packed - metadata == sources
