"""Timing whole processes, unwatched and watched."""

import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

#: Idle worker threads spin, which would count as CPU time. An installed package has its bytecode.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}


class Run(NamedTuple):
    seconds: float
    megabytes: float
    status: int
    output: bytes


def run(arguments, folder):
    """Run this interpreter. The CPU time includes that of its children."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | ENVIRONMENT,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        seconds = usage.ru_utime + usage.ru_stime
        return Run(seconds, usage.ru_maxrss / 1024, process.returncode, output.read())


def compare(plain, watched, folder, rounds):
    """The pair of runs with the median ratio.

    The two of a pair take turns on one core, so that they meet the same noise.
    """
    cores = queue.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[:rounds]:
        cores.put(core)

    def pair(_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, (plain, watched), [folder] * 2))

    def take_core():
        os.sched_setaffinity(0, [cores.get()])

    with ThreadPoolExecutor(cores.qsize(), initializer=take_core) as pool:
        pairs = sorted(pool.map(pair, range(rounds)), key=lambda x: x[1].seconds / x[0].seconds)
    without, under = pairs[len(pairs) // 2]
    assert without.status == 0, f"python {' '.join(map(str, plain))} fails without fptrap"
    return without, under
