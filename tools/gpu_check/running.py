"""One job in processes of its own, with a time limit. The caller never touches CUDA, which would not survive a fork."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

_LINES = 40  # that are kept of a failure's messages


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict.startswith("FAILED")


def run(job: Callable[[], None], seconds: float, ranks: int = 1) -> Result:
    """Call a job in an empty folder, on several ranks as `torchrun` would. It passes unless it raises or is late."""
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        folder, began, port = Path(name), time.monotonic(), _free_port()
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=_rank, args=(job, folder, rank, ranks, port)) for rank in range(ranks)]
        try:
            for child in children:
                child.start()
            codes = _wait(children, began + seconds)
        finally:
            for child in filter(lambda child: child.pid, children):
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with its loaders' workers
                child.kill()
                child.join()
        blamed = next((rank for rank, code in enumerate(codes) if code), None)
        late = blamed is None and None in codes
        verdict = f"FAILED: over {seconds:g} s" if late else "passed" if blamed is None else "FAILED"
        output, messages = (_read(folder / f"{stream}-{blamed or 0}.txt") for stream in ("out", "err"))
        shown = output + ([] if verdict == "passed" else messages[-_LINES:])
        return Result(verdict, time.monotonic() - began, "\n".join(shown).replace(name, "."))


def _wait(children: list, deadline: float) -> list[int | None]:
    """Their exit codes, once all have ended, one has failed, or the time is up."""
    while True:
        codes = [child.exitcode for child in children]
        if any(codes) or None not in codes or time.monotonic() >= deadline:
            return codes
        wait([child.sentinel for child, code in zip(children, codes, strict=True) if code is None], timeout=0.2)


def _rank(job: Callable[[], None], folder: Path, rank: int, ranks: int, port: int) -> None:
    os.setsid()
    os.chdir(folder)
    sys.stdout, sys.stderr = (Path(f"{stream}-{rank}.txt").open("w", 1) for stream in ("out", "err"))  # noqa: SIM115
    os.dup2(sys.stdout.fileno(), 1)
    os.dup2(sys.stderr.fileno(), 2)
    if ranks > 1:
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    job()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _read(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.exists() else []
