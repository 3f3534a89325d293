"""Run every check that needs a CUDA card, in under ten minutes, and print a report to send to the maintainers.

It ends with 0 if all passed, 1 if any failed, and 2 if there is no card. It needs Linux, and 6 GB in $TMPDIR.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tools.gpu_check import jobs
from tools.gpu_check.running import Result, run

LOOKING = 30  # seconds in which to find the cards
Check = tuple[str, Callable[[], None] | None, int, int]  # its title, job, time limit in seconds, and ranks


def checks(size: jobs.Size, accelerator: str, cards: int) -> list[Check]:
    """One that needs more cards has no job."""

    def if_several(job: Callable[[], None]) -> Callable[[], None] | None:
        return job if cards > 1 else None

    return [
        ("The CUDA tests", partial(jobs.cuda_tests, size, distributed=False), 120, 1),
        ("One noisy update, beside Opacus", partial(jobs.update, size, accelerator), 40, 1),
        ("Ridge at ImageNet's shape", partial(jobs.ridge, size, accelerator), 130, 1),
        ("The ImageNet recipe, cut short", partial(jobs.recipe, size, accelerator, cards), 130, cards),
        ("Every method on two ranks", if_several(partial(jobs.every_method, size, accelerator, 2)), 60, 2),
        ("The CUDA tests of two ranks", if_several(partial(jobs.cuda_tests, size, distributed=True)), 80, 1),
    ]


def section(title: str, result: Result) -> str:
    """Markdown, without the paths of this user."""
    output = result.output.replace(str(jobs.ROOT), ".").replace(str(Path.home()), "~")
    heading = f"\n## {title}: {result.verdict}" + (f" ({result.seconds:.0f} s)" if result.seconds else "")
    return f"{heading}\n\n```text\n{output}\n```" if output else heading


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try these checks on the CPU, at a tiny size")
    rehearsal = parser.parse_args(words).rehearse
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it from the start
    if (found := run(jobs.describe_machine, LOOKING)).failed:
        print(section("Looking for cards", found))
        return 1
    machine = json.loads(found.output.splitlines()[-1])
    cards, releases = machine["cards"], machine["releases"]
    if not (cards or rehearsal):
        cause = "has no CUDA support" if releases["CUDA"] is None else "finds none; see `nvidia-smi`"
        print(f"NO CUDA CARD, so nothing was checked: torch {releases['torch']} {cause}.")
        return 2

    print("# Rehearsal on the CPU, which says nothing of any GPU" if rehearsal else "# GPU check")
    print(f"\n- Cards: {', '.join(cards) or 'none'}\n- System: {machine['system']}")
    print(f"- Releases: {', '.join(f'{name} {release}' for name, release in releases.items() if release)}", flush=True)
    results = []
    planned = checks(jobs.TINY, "cpu", 2) if rehearsal else checks(jobs.Size(), "cuda", len(cards))
    for title, job, seconds, ranks in planned:
        results.append(Result("not run, since it needs two cards") if job is None else run(job, seconds, ranks))
        print(section(title, results[-1]), flush=True)
    passed, failed = sum(result.verdict == "passed" for result in results), sum(result.failed for result in results)
    print(f"\n{passed} passed, {failed} failed and {len(results) - passed - failed} not run.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
