"""Plant faults in the package, one at a time and in memory, and list those that no test notices.

The exit status is 0 if every fault was tried and noticed, or is listed in equivalent.toml, which lists no others.
"""

import gc
import math
import os
import random
import sys
import tempfile
import tomllib
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

import pytest

from tools.mutants.campaign import Campaign
from tools.mutants.faults import Fault, Source
from tools.mutants.trials import cpu_seconds

# What a certificate rests on: the accounting, the mechanisms, the records and the request path.
WATCHED = (
    *("accounting/**/*.py", "mechanisms/*.py", "records/*.py", "engine/*.py", "methods/anchored/noisy_*.py"),
    *(f"methods/heads/{name}.py" for name in ("solve[dr]*", "summ*", "objectives", "langevin_convex", "newton")),
    *(f"methods/heads/{name}.py" for name in ("descent_to_delete", "certified_removal")),
    *(f"methods/private/{name}.py" for name in ("*_gradient*", "poisson", "steps", "chain", "descent")),
    *(f"methods/sharded/{name}.py" for name in ("placement", "replay")),
)


def parse() -> Namespace:
    parser = ArgumentParser(prog="python -m tools.mutants", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all that certificates rest on)")
    parser.add_argument("--tests", nargs="+", default=["tests"], help="the tests to use (default: all)")
    parser.add_argument("--sample", type=int, help="try only this many faults, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    parser.add_argument("--minutes", type=float, default=math.inf, help="CPU time after which to stop; a rerun goes on")
    parser.add_argument("--patience", type=float, default=10, help="seconds of tests for one fault (default: 10)")
    parser.add_argument("--package", default="lightning_unlearn", help="the package in the current folder")
    return parser.parse_args()


class Plugin:
    """Takes pytest's place once it has collected the tests."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.status = options, 2
        folder = Path(options.package)
        usual = {path for pattern in WATCHED for path in folder.glob(pattern)}
        named = [path.resolve(strict=True).relative_to(Path.cwd()) for path in options.paths]
        chosen = {file for path in named for file in (path.rglob("*.py") if path.is_dir() else [path])} or usual
        self.sources = [Source(path) for path in sorted(usual | chosen)]
        self.faults = [fault for source in self.sources if source.path in chosen for fault in source.faults]
        # In random order, so that a run which is cut short is a fair sample too.
        self.faults.sort(key=lambda fault: random.Random(f"{options.seed} {fault.key}").random())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed or not session.items:
            return True
        campaign = Campaign(session, self.options.package, self.sources, 60 * self.options.minutes)
        gc.freeze()  # or each fork's first collection copies all of torch
        if campaign.survey():
            gc.freeze()  # and what the survey imported
            self.status = self._report(campaign, self.faults[: self.options.sample])
        else:
            print("The time ran out while finding what the tests reach. Run this again to go on.")
        return True

    def _report(self, campaign: Campaign, faults: list[Fault]) -> int:
        listed = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text("utf-8"))["fault"]
        equivalent = {(entry["file"], diff) for entry in listed for diff in entry["diffs"]}
        plantable = {(fault.source.path.as_posix(), fault.diff) for fault in self.faults}
        files = {file for file, _ in plantable}
        stale = sorted(entry for entry in equivalent - plantable if entry[0] in files)
        for file, diff in stale:
            print(f"{file}: equivalent.toml lists a fault that is no longer there\n{diff}")
        counts, survivors, started = Counter[str](), [], cpu_seconds()
        for fault in faults:
            if (fault.source.path.as_posix(), fault.diff) in equivalent:
                counts["equivalent"] += 1
            elif (verdict := campaign.judge(fault, self.options.patience)) is None:
                counts["left"] += 1
            elif verdict.killer:
                counts["killed"] += 1
            else:
                note = f"{verdict.untried} slower tests not tried" if verdict.untried else "survived"
                survivors.append((fault, note if verdict.passed else "no test reaches it"))
        for fault, note in sorted(survivors, key=lambda pair: (pair[0].source.path, pair[0].old.lineno)):
            print(f"{fault.source.path}:{fault.old.lineno} {fault.place}: {note}\n{fault.diff}")
        tried = counts["killed"] + len(survivors)
        print(
            f"\nKilled {counts['killed']:,} of {tried:,} ({counts['killed'] / max(tried, 1):.1%}). Beside those, "
            f"{counts['equivalent']:,} are equivalent and {counts['left']:,} were left for want of time, out of "
            f"{len(self.faults):,} in these files.\nCPU time: {started:,.0f} s to prepare, and "
            f"{cpu_seconds() - started:,.0f} s for the faults."
        )
        return int(bool(survivors or stale or counts["left"]))


def main() -> int:
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # nor does CUDA's own check for a device
    plugin = Plugin(parse())
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-qqs", "--tb=line", "--assert=plain", f"--basetemp={scratch}/tests"]
        pytest.main([*plugin.options.tests, *flags], plugins=[plugin])
    return plugin.status


if __name__ == "__main__":
    sys.exit(main())
