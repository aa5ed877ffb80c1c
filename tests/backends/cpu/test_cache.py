"""Start-up, and the on-disk cache of kernels and Numba loops."""

import os
import sys

import pytest

import ioukit as ik
from ioukit._backends.cpu import cache
from tests.support.processes import run_script

# Rotated boxes in this number use the R-tree, whose loops are Numba's.
SEARCH = "print(ik.nms([[0, 0, 2, 2, 1]] * 2000, range(2000), fmt='cxcywh_rad_cw'))"


def list_entries(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir()}


def test_import_loads_no_large_dependency():
    modules = "{'torch', 'numba', 'llvmlite', 'typer', 'rich', 'matplotlib'}"
    assert run_script(f"print({modules} & set(sys.modules))") == "set()"


def test_a_later_process_compiles_nothing_and_imports_no_compiler(tmp_path):
    script = """
        run_large_job()
        ik.ciou.using(gate={})([0, 0, 1, 1], [0, 0, 2, 2])
        print(sorted({{"torch", "numba", "ioukit._backends.cpu.codegen"}} & set(sys.modules)))
    """
    assert (
        run_script(script.format(0.5), IOUKIT_CACHE_DIR=tmp_path)
        == "['ioukit._backends.cpu.codegen']"
    )
    entries = list_entries(tmp_path)
    assert run_script(script.format(0.3), IOUKIT_CACHE_DIR=tmp_path) == "[]"
    assert list_entries(tmp_path) == entries != {}


@pytest.mark.parametrize(
    ("script", "expected"),
    [("run_large_job(); print(1)", "1"), pytest.param(SEARCH, "[1999]", marks=pytest.mark.slow)],
)
def test_corrupt_entries_are_rebuilt(script, expected, tmp_path):
    run_script(script, IOUKIT_CACHE_DIR=tmp_path)
    entries = list_entries(tmp_path)
    assert run_script(script, IOUKIT_CACHE_DIR=tmp_path, NUMBA_DISABLE_JIT=1) == expected
    assert list_entries(tmp_path) == entries != {}
    corrupt = {}
    for path in entries:
        content = path.read_bytes()
        corrupt[path] = content[:512] + bytes(512) + content[1024:]
        path.write_bytes(corrupt[path])
    assert run_script(script, IOUKIT_CACHE_DIR=tmp_path) == expected
    assert all(path.read_bytes() != content for path, content in corrupt.items())


@pytest.mark.slow
def test_cached_loops_load_without_scipy():
    run_script(SEARCH)
    assert run_script(f"{SEARCH}; print('scipy.linalg' in sys.modules)").split() == [
        "[1999]",
        "False",
    ]


def test_a_home_directory_that_cannot_be_written(tmp_path):
    home = tmp_path / "file"  # not even root can create a directory inside a file
    home.touch()
    variables = {"HOME": home, "XDG_CACHE_HOME": "", "IOUKIT_CACHE_DIR": ""}
    if sys.platform == "win32":  # its cache directory does not depend on HOME
        variables["IOUKIT_CACHE_DIR"] = home / "cache"
    assert run_script("run_large_job(); print('done')", **variables) == "done"


@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")
def test_variables_select_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path / "explicit"))
    assert cache.get_directory() == tmp_path / "explicit"
    monkeypatch.delenv("IOUKIT_CACHE_DIR")
    assert cache.get_directory() == tmp_path / "ioukit"


def test_eviction_removes_only_the_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    unrelated = tmp_path / "notes.txt"
    unrelated.write_bytes(bytes(5000))
    for i in range(6):
        existing = set(tmp_path.iterdir())
        cache.write_entry(str(i), bytes([i]) * 1000)
        (path,) = set(tmp_path.iterdir()) - existing
        os.utime(path, (i, i))
    assert [cache.read_entry(str(i)) for i in range(6)] == [None] * 3 + [
        bytes([i]) * 1000 for i in range(3, 6)
    ]
    assert unrelated.exists()


def test_the_source_digest_covers_subpackages(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path)
    (tmp_path / "outer" / "inner").mkdir(parents=True)
    digests = set()
    for text in "x = 1", "x = 2":
        (tmp_path / "outer" / "inner" / "module.py").write_text(text)
        digests.add(cache.hash_sources.__wrapped__("outer"))
    assert len(digests) == 2


def test_the_digest_without_source_files_depends_on_the_version(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path)
    digest = cache.hash_sources.__wrapped__("outer")
    monkeypatch.setattr(ik, "__version__", "99.0")
    assert cache.hash_sources.__wrapped__("outer") != digest
