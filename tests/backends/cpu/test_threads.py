"""Threads, thread limits, forks and interrupts."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ioukit as ik
from ioukit._backends.cpu import launch, thread_pool
from tests.support.box_oracle import make_random_boxes
from tests.support.processes import run_script

needs_two_threads = pytest.mark.skipif(thread_pool.get_thread_limit() < 2, reason="needs 2 threads")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@needs_two_threads
def test_only_large_jobs_use_threads():
    script = """
        ik.iou([0, 0, 1, 1], [0, 0, 1, 1])
        print(count_workers())
        run_large_job()
        print(count_workers() > 0)
    """
    assert run_script(script).split() == ["0", "True"]


@needs_two_threads
@pytest.mark.parametrize(
    ("setup", "variables"),
    [
        ("", {"OMP_NUM_THREADS": 1}),
        ("", {"NUMBA_NUM_THREADS": 1}),
        pytest.param("import numba; numba.set_num_threads(1)", {}, marks=pytest.mark.slow),
        pytest.param("import torch; torch.set_num_threads(1)", {}, marks=pytest.mark.slow),
    ],
)
def test_thread_limits_apply(setup, variables):
    assert run_script(f"{setup}\nrun_large_job(); print(count_workers())", **variables) == "0"


def test_torch_thread_count_is_unchanged():
    boxes, previous = torch.tensor(make_random_boxes(2000, 0)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        ik.iou.pairwise(boxes, boxes)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(previous)


def test_sums_do_not_depend_on_the_thread_count(monkeypatch):
    a, b = make_random_boxes((900, 1), 0), make_random_boxes((1, 700), 1)
    results = {ik.ciou.loss(torch.tensor(a), torch.tensor(b)).item()}
    for count in 1, 2, 12:
        monkeypatch.setattr(thread_pool, "get_thread_limit", lambda count=count: count)
        results.add(ik.ciou.loss(a, b))
    assert len(results) == 1


def test_a_task_error_reaches_the_caller():
    with pytest.raises(IndexError):
        thread_pool.run_parallel([lambda: None, [].pop, lambda: None])


def test_threads_that_race_to_compile_get_the_right_kernels():
    a, b = make_random_boxes(1200, 0), make_random_boxes(1100, 1)
    offsets = np.random.default_rng().random(3).tolist() * 3  # so that no cache has the kernels

    def make_measure(offset):
        return ik.measure(lambda a, b: ik.iou(a, b) + offset)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: x.pairwise(a, b), list(map(make_measure, offsets))))
    for offset, result in zip(offsets, results, strict=True):
        assert np.array_equal(result, ik.iou.pairwise(a, b) + offset)


def test_kernels_run_in_a_thread_with_a_small_stack():
    script = """
        boxes = np.random.default_rng(0).uniform(1, 50, (1000, 5))
        def run_kernels():
            for shapes, fmt in (boxes[:, :4], "xywh"), (boxes, "cxcywh_rad_cw"):
                matrix = ik.iou.pairwise(shapes[:10], shapes, fmt=fmt)
                print(matrix.sum(), ik.nms(shapes[:100], shapes[:100, 0], fmt=fmt).sum())
        run_kernels()
        threading.stack_size(128 * 1024)
        threading.Thread(target=run_kernels).start()
    """
    lines = run_script(script).splitlines()
    assert lines[2:] == lines[:2]


def test_concurrent_calls_of_one_kernel_have_separate_workspaces():
    scenes = [make_random_boxes(1000, seed) for seed in range(8)]

    def run_nms(boxes):
        return ik.nms(boxes, boxes[:, 0], 0.3).tolist()

    expected = list(map(run_nms, scenes))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_nms, scenes * 20)) == expected * 20


def test_a_thread_that_outlives_the_main_thread():
    script = """
        def run_late():
            threading.main_thread().join()
            run_large_job()
            print(ik.nms(np.tile([[[0, 0], [1, 0], [0, 1]]], (2, 1, 1)), [1, 2], fmt="polygon"))
        threading.Thread(target=run_late).start()
    """
    assert run_script(script) == "[1]"


@needs_fork
def test_fork_while_another_thread_compiles(tmp_path):
    script = """
        import signal, time
        from ioukit._backends.cpu import loader
        compile_module, is_compiling = loader.compile_module, threading.Event()

        def compile_slowly(*args):
            is_compiling.set()
            time.sleep(0.3)
            return compile_module(*args)

        run_large_job()
        loader.compile_module = compile_slowly
        threading.Thread(target=ik.giou, args=([0, 0, 1, 1], [0, 0, 2, 2])).start()
        assert is_compiling.wait(60)
        if os.fork() == 0:
            signal.alarm(60)
            run_large_job()
            os._exit(int(ik.ios([0, 0, 1, 1], [0, 0, 2, 2]) != 1))
        print(os.wait()[1])
    """
    assert run_script(script, IOUKIT_CACHE_DIR=tmp_path) == "0"


@needs_fork
@pytest.mark.slow
@pytest.mark.parametrize("import_before_fork", [True, False])
def test_large_tensors_in_a_child_forked_after_openmp_started(import_before_fork):
    """GNU OpenMP's threads do not survive a fork, so a parallel region there never ends."""
    script = f"""
        import signal, torch
        boxes = torch.tensor([[0.0, 0, 2, 2]] * 2000)
        torch.ones(10**6).exp()
        if {import_before_fork}:
            ik.iou.pairwise(boxes, boxes)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(ik.iou.pairwise(boxes, boxes).numpy().min() != 1))
        print(os.wait()[1])
    """
    assert run_script(script) == "0"


@needs_fork
@needs_two_threads
@pytest.mark.slow
def test_torch_operations_in_a_child_forked_after_a_kernel_started_openmp():
    script = """
        import signal, torch
        boxes = torch.tensor([[0.0, 0, 2, 2]] * 2000)
        for _ in range(2):
            ik.iou.pairwise(boxes, boxes)
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(int(torch.ones(10**6).sum() != 10**6))
            print(os.wait()[1])
    """
    assert run_script(script).split() == ["0", "0"]


class MatrixDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        boxes = torch.tensor(make_random_boxes(1200, seed), dtype=torch.float32)
        return ik.giou.pairwise(boxes, boxes)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "method",
    [pytest.param("fork", marks=needs_fork), pytest.param("spawn", marks=pytest.mark.slow)],
)
def test_dataloader_workers(method):
    expected = [MatrixDataset()[seed] for seed in range(4)]  # starts threads before any fork
    loader = torch.utils.data.DataLoader(
        MatrixDataset(), None, num_workers=2, multiprocessing_context=method, timeout=120
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fmt", ["xyxy", "polygon"])
def test_long_jobs_return_to_python_between_parts(fmt, monkeypatch, force_path):
    """Python handles Ctrl-C only between native calls."""
    a, b = (ik.convert(make_random_boxes(count, count), "xyxy", fmt) for count in (300, 200))
    expected, get_kernel, calls = ik.iou.pairwise(a, b, fmt=fmt), launch.get_kernel, []
    force_path(small_tasks=True)
    monkeypatch.setattr(launch, "get_kernel", lambda *args: calls.append(1) or get_kernel(*args))
    assert np.array_equal(ik.iou(a[:, None], b, fmt=fmt), expected)
    assert len(calls) > 8
