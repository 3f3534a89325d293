"""Finds which tests reach which statements, and then tries each fault against those. pytest's cache keeps both."""

import hashlib
import importlib
import pkgutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import pytest

from tools.mutants.faults import Fault, Source
from tools.mutants.planting import Planter
from tools.mutants.trials import Runner, cpu_seconds, in_fork


@dataclass
class Verdict:
    """What is known of one fault. `passed` has the tests that missed it, each with its file's digest."""

    killer: str | None = None
    passed: list[str] = field(default_factory=list)
    untried: int = 0


class Campaign:
    """One run over the collected tests.

    Args:
        sources: Every file that is watched, which may be more than those of this run's faults.
        budget: The CPU seconds after which no more work is begun.
    """

    def __init__(self, session: pytest.Session, package: str, sources: Sequence[Source], budget: float) -> None:
        root = importlib.import_module(package)
        for module in pkgutil.walk_packages(root.__path__, f"{package}."):
            importlib.import_module(module.name)
        self.cache, self.sources, self.budget = session.config.cache, sources, budget
        self.planter, self.runner = Planter(package), Runner()
        session.config.pluginmanager.register(self.runner)
        self.items = {item.nodeid: item for item in session.items}
        self.texts = {path: path.read_text("utf-8") for path in sorted({item.path for item in session.items})}
        self.digests = {path: _digest([text]) for path, text in self.texts.items()}
        self.seconds: dict[str, float] = {}
        self.reaching: dict[object, set[str]] = defaultdict(set)  # by statement, and by file for its constants
        self.kills: dict[object, Counter[str]] = defaultdict(Counter)

    @property
    def spent(self) -> bool:
        """Whether the budget is."""
        return cpu_seconds() > self.budget

    def survey(self) -> bool:
        """Run each test without a fault, and note what it reaches. False if the budget ended that."""
        owners = {fault.statement: source for source in self.sources for fault in source.faults}
        marks = {statement: number for number, statement in enumerate(owners)}
        statements, watched = list(marks), _digest(source.text for source in self.sources)
        for path, digest in self.digests.items():
            items = [item for item in self.items.values() if item.path == path]
            key = f"mutants/reach/{_digest([watched, digest, *(item.nodeid for item in items)])}"
            if (found := self.cache.get(key, None)) is None:
                if self.spent:
                    return False
                found = in_fork(lambda: self._reach(items, marks))  # noqa: B023 - called at once
                if len(found) < len(items):
                    raise RuntimeError(f"{items[len(found)].nodeid} ends its process, even without a fault.")
                self.cache.set(key, found)
            for name, outcomes, seconds, numbers, modules in found:
                for module in modules:  # once here, and not in each fork
                    with suppress(ImportError):  # a test may have written it
                        importlib.import_module(module)
                if "failed" in outcomes:
                    print(f"Left out, since it fails without a fault: {name}")
                    continue
                self.seconds[name] = seconds
                for statement in (statements[number] for number in numbers):
                    self.reaching[statement].add(name)
                    self.reaching[owners[statement]].add(name)
        return True

    def _reach(self, items: list[pytest.Item], marks: dict[Any, int]) -> Iterator[Any]:
        reached = self.planter.watch(self.sources, marks)
        self.planter.clear_caches()
        known = set(sys.modules)
        for item, outcomes, seconds in self.runner.run(items):
            numbers = [number for number, byte in enumerate(reached[:]) if byte]
            imported = [name for name in sys.modules if name not in known]
            known.update(imported)
            yield item.nodeid, sorted(outcomes), seconds, numbers, imported
            reached[:] = bytes(len(marks))
            self.planter.clear_caches()

    def judge(self, fault: Fault, patience: float) -> Verdict | None:
        """Try the tests that reach a fault, for `patience` seconds of their usual time. `None` if out of budget."""
        key, source = f"mutants/verdict/{fault.key}", fault.source
        verdict = Verdict(**self.cache.get(key, {}))
        if not self._stands(verdict.killer):
            verdict.killer = None
            order = sorted(self._reaching(fault), key=lambda name: (self._cost(name, fault), name))
            done = {name for name in order if self._stamp(name) in verdict.passed}
            starts = accumulate((self.seconds[name] for name in order), initial=0)
            due = [name for name, start in zip(order, starts, strict=False) if start < patience and name not in done]
            if due and self.spent:
                return None
            passed = in_fork(lambda: self._try(fault, due)) if due else []
            verdict.passed += map(self._stamp, passed)
            verdict.killer = next(iter(due[len(passed) :]), None)  # it failed, crashed or ran out of time
            verdict.untried = len(order) - len(done) - len(passed)
            self.cache.set(key, vars(verdict))
        if verdict.killer:
            self.kills[source, fault.place][verdict.killer] += 1
            self.kills[source][verdict.killer] += 1
        return verdict

    def _stands(self, killer: str | None) -> bool:
        """Whether a kill still counts: its test passes without the fault, or this run left it out."""
        if killer is None or killer in self.items:
            return killer in self.seconds
        file, *_, name = killer.partition("[")[0].split("::")
        return Path(file).exists() and f"def {name.rpartition('.')[2]}(" in Path(file).read_text("utf-8")

    def _reaching(self, fault: Fault) -> set[str]:
        if fault.statement not in fault.source.tree.body:
            return self.reaching[fault.statement]
        # A constant counts for the tests that run any of its file, and for those that name it.
        naming = {path for path, text in self.texts.items() if fault.place in text}
        return self.reaching[fault.source] | {name for name in self.seconds if self.items[name].path in naming}

    def _cost(self, name: str, fault: Fault) -> float:
        """A test's seconds for each chance to kill, which is judged by its name and by what it has killed nearby."""
        source = fault.source
        chance = 30 * self.kills[source, fault.place][name] + 3 * self.kills[source][name]
        return (self.seconds[name] + 0.01) / (1 + chance + 10 * (source.path.stem in self.items[name].path.stem))

    def _try(self, fault: Fault, names: list[str]) -> Iterator[str]:
        if not self.planter.plant(fault):
            return
        self.planter.clear_caches()
        usual = [self.seconds[name] for name in names]
        for item, outcomes, _ in self.runner.run([self.items[name] for name in names], usual):
            if "failed" in outcomes:
                return
            yield item.nodeid

    def _stamp(self, name: str) -> str:
        return _digest([name, self.digests[self.items[name].path]])


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
