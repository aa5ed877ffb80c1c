"""Two gloo processes on Linux's loopback interface."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from tests.support.adapters import OFFLINE_ENVIRONMENT, ROOT


def start_python(directory, *arguments, **variables):
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "YOLO_CONFIG_DIR": str(directory)}
    environment = os.environ | OFFLINE_ENVIRONMENT | variables
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0
    )


def wait_for_success(processes):
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its forked rank


@contextmanager
def fork_two_ranks(directory):
    """Yield the rank, in a script from `start_python`. The two ranks share its imports."""
    child_id = os.fork()
    rank = 0 if child_id else 1
    dist.init_process_group("gloo", (directory / "store").as_uri(), timedelta(seconds=200), 2, rank)
    yield rank
    dist.barrier()
    dist.destroy_process_group()
    if child_id:
        assert os.waitpid(child_id, 0)[1] == 0
