"""Runs collected tests in forks of this process, so that torch, Lightning and the tests are imported only once."""

import json
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pytest

LEAST_SECONDS = 3.0  # for any test: alone in its fork, it may be the first to import something
_MOST_MEMORY = 8 << 30  # a fault may ask for an array of any size


def in_fork(work: Callable[[], Iterator[Any]]) -> list[Any]:
    """All that `work` yields in a fork, up to its death if it dies. An exception from it is raised here."""
    with tempfile.TemporaryFile("w+", buffering=1) as results:
        if not (child := os.fork()):
            try:
                os.setsid()
                for stream in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
                resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
                if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
                    torch.cuda._is_in_bad_fork = lambda: False  # a mere look for a device sets it, and stops `ddp_fork`
                for result in work():
                    print(json.dumps({"result": result}), file=results)
            except Exception:
                print(json.dumps({"error": traceback.format_exc()}), file=results)
            finally:
                os._exit(0)
        try:
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # with the ranks and workers that a test left behind
            os.waitpid(child, 0)
        results.seek(0)
        lines = [json.loads(line) for line in results]
    if lines and "error" in lines[-1]:
        raise RuntimeError(lines[-1]["error"])
    return [line["result"] for line in lines]


class Runner:
    """A pytest plugin that runs single tests, and hears how they end."""

    def __init__(self) -> None:
        self.outcomes: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        """Report a failure without its traceback, whose text takes longer than most tests."""
        if call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception):
            return None
        return pytest.TestReport(item.nodeid, item.location, {}, "failed", "", call.when)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.outcomes.add(report.outcome)

    def run(
        self, items: Sequence[pytest.Item], usual: Sequence[float] | None = None
    ) -> Iterator[tuple[pytest.Item, set[str], float]]:
        """Each test with its outcomes and its CPU seconds. Far beyond its `usual` seconds, the process is killed."""
        for number, (item, following) in enumerate(zip(items, [*items[1:], None], strict=True)):
            if usual is not None:  # CPU time finds an endless loop on a busy machine too; the clock finds a deadlock
                signal.setitimer(signal.ITIMER_PROF, LEAST_SECONDS + 3 * max(usual[: number + 1]))
                signal.setitimer(signal.ITIMER_REAL, 60 + 20 * usual[number])
            self.outcomes, started = set(), cpu_seconds()
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            yield item, self.outcomes, cpu_seconds() - started


def cpu_seconds() -> float:
    """Of this process and those that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
