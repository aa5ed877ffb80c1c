"""Contract tests for the private Numba API that ioukit uses."""

import ctypes

import numpy as np

from ioukit._backends.cpu.numba_internals import jit, jit_inline, trailing_zeros


@jit_inline
def find_lowest_bit(x):
    return trailing_zeros(x)


def find_lowest_bits(values):
    return np.array([find_lowest_bit(x) for x in values])


def test_a_cached_loop_loads_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    for hit_count in 0, 1:
        loop = jit(find_lowest_bits)
        assert loop(np.array([1, 12, 2**40])).tolist() == [0, 2, 40]
        assert sum(loop.stats.cache_hits.values()) == hit_count


def test_loops_release_the_gil(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    assert jit(lambda function: function())(holds_gil) == 0


def test_division_by_zero_follows_numpy(tmp_path, monkeypatch):
    monkeypatch.setenv("IOUKIT_CACHE_DIR", str(tmp_path))
    assert jit(lambda x: 1 / x)(0.0) == np.inf
