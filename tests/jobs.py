"""SLURM jobs on this machine: forked tasks on the loopback, and a stand-in for `scontrol`."""

import multiprocessing
import os
import socket
import time
from contextlib import contextmanager
from pathlib import Path

TWO = {"strategy": "ddp", "devices": 2}


def slurm_environment(rank=0, tasks=1):
    """The variables of one task. Calls of `scontrol` are written to the file `requeued`."""
    if not Path("scontrol").exists():
        Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
        Path("scontrol").chmod(0o755)
    own = {"NTASKS": tasks, "NTASKS_PER_NODE": tasks, "PROCID": rank, "LOCALID": rank}
    own |= {"JOB_ID": 7, "JOB_NAME": "job", "NODEID": 0, "NODELIST": "127.0.0.1"}
    path = f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"
    return {f"SLURM_{name}": str(value) for name, value in own.items()} | {"PATH": path}


@contextmanager
def job(script, tasks=2):
    """The running processes of a job. Those that are left at the end are killed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])

    def task(environment):
        os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        script()

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=task, args=[slurm_environment(rank, tasks)]) for rank in range(tasks)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def until(condition, what):
    """Wait for something that another process does."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.01)


def statuses(processes):
    """Once they have all ended."""
    until(lambda: not any(process.is_alive() for process in processes), "the ranks to end")
    return [process.exitcode for process in processes]


def hold(name):
    """Tell the test that this rank has got here, and stay until the file `go` appears."""
    Path(name).touch()
    until(Path("go").exists, "the test")
