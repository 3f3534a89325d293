"""MergedShards beside one adapter trained on all rows, on WordNet's glosses, in one thread.

python -m benchmarks.merged [lm] [classifier]

Each side takes the candidate with the best validation score. Times are CPU time. Every result is saved under --results
at once, and is not measured again. The plot is drawn there too.
"""

import argparse
import ctypes
import logging
import platform
import warnings
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.merged_runs import Runs, Setting
from benchmarks.merged_tasks import TASKS
from lightning_unlearn.accounting.sharding import expected_cost, expected_merged_cost

SHARDS, SLICES = 8, 8  # with which a person costs under a tenth of one pass


@dataclass(frozen=True)
class Study:
    """What is tried for one task.

    Attributes:
        baselines: The best of all is compared with `few`, and the best of those that make one pass with `many`.
        few: Settings with few shards, under which a person should cost a tenth of the best baseline at most.
        many: A setting with `SHARDS` and `SLICES`, from which the curves start.
        fewer: One more for the best baseline, which saves less.
    """

    baselines: tuple[Setting, ...]
    few: tuple[Setting, ...]
    many: Setting
    scales: tuple[float, ...]
    other_shards: tuple[int, ...]
    fewer: Setting | None = None


STUDIES = {
    "lm": Study(
        baselines=(Setting(6e-3, 16, 1), Setting(5e-3, 16, 2), Setting(4e-3, 16, 3, beta=0.95)),
        few=tuple(Setting(rate, 16, 1, 3, 16) for rate in (3e-3, 6e-3, 1.1e-2)),
        many=Setting(6e-3, 16, 1, SHARDS, SLICES),
        scales=(1.0, 1.05, 1.1),
        other_shards=(32,),
        fewer=Setting(6e-3, 16, 1, 2, 16),
    ),
    "classifier": Study(
        baselines=(Setting(3e-3, 32, 1), Setting(3e-3, 32, 3), Setting(2e-3, 32, 5)),
        few=(
            Setting(3e-3, 32, 1, 2, 16),
            Setting(1.5e-3, 32, 1, 2, 16, head=3),
            Setting(5e-3, 32, 1, 2, 16, head=4, beta=0.95),
            Setting(3e-3, 32, 1, 3, 2),
            Setting(3e-3, 32, 1, 4, 1),
        ),
        many=Setting(5e-3, 32, 1, SHARDS, SLICES),
        scales=(1.0, 1.25),
        other_shards=(4, 16, 32),
    ),
}


def tuned(runs, settings, scales):
    """The setting and the scale that are best on validation."""
    return min(product(settings, scales), key=lambda pair: runs.merged(pair[0], "validation", pair[1]))


def scores(runs, setting, scales):
    """On the test rows, at the scale that is best on validation."""
    _, scale = tuned(runs, [setting], scales)
    return {"scale": scale, "merged": runs.merged(setting, "test", scale), **runs.apart(setting, "test")}


def compare(runs, baselines, settings, scales):
    """Print the best of each side. Return them, with the scores and what one person costs in seconds.

    That is the mean over all people, from a line through some timed requests' seconds against their steps.
    """
    (baseline, _), (setting, scale) = tuned(runs, baselines, [1.0]), tuned(runs, settings, scales)
    found, whole, retraining = scores(runs, setting, scales), runs.merged(baseline, "test"), runs.seconds(baseline)
    timed = runs.requests(setting, scale, 3)
    line = np.polynomial.Polynomial.fit(*([cost[name] for cost in timed] for name in ("steps", "seconds")), 1)
    seconds = float(line(np.mean(runs.steps_by_person(setting))))
    print(f"\n{runs.task.name}\nbaseline ({baseline}): {whole:.3f} in {retraining:.0f} s\n{setting}: {found}")
    print(f"fit: {runs.seconds(setting):.0f} s. One person: {seconds:.1f} s, {retraining / seconds:.1f} times faster")
    if runs.task is TASKS["lm"]:
        base = runs.base("test")
        print(f"base: {base:.3f}. Share of the gain: {(base - found['merged']) / (base - whole):.1%}")
    return baseline, setting, found | {"seconds": seconds}


def study(name, runs):
    """Print a task's figures, and return its points by shards and by request size, beside a baseline of one pass."""
    plan = STUDIES[name]
    best, few, with_few = compare(runs, plan.baselines, plan.few, plan.scales)
    once, many, with_many = compare(runs, [one for one in plan.baselines if one.epochs == 1], [plan.many], plan.scales)
    if name == "lm":
        print(f"latency: {runs.latency(best, many)}\nmegabytes: {runs.disk(many)}")
        print(runs.exposure(many.rate, skipping=False), runs.exposure(many.rate, skipping=True), sep="\n")
    else:
        print(f"rows dealt to people at random: {scores(runs, replace(few, mixed=True), plan.scales)}")

    whole = dict.fromkeys(("merged", "ensemble", "alone"), runs.merged(once, "test"))
    by_shards = {1: whole, few.shards: with_few, SHARDS: with_many}
    if plan.fewer:
        by_shards[plan.fewer.shards] = compare(runs, [best], [plan.fewer], plan.scales)[2]
    by_shards |= {count: scores(runs, replace(many, shards=count), plan.scales) for count in plan.other_shards}
    by_size = {1: with_many} | {size: runs.request_for(many, with_many["scale"], size, "test") for size in (10, 100)}
    for label, points in (("shards", by_shards), ("people", by_size)):
        for at, point in sorted(points.items()):
            point |= {"share": point["seconds"] / runs.seconds(once)} if "seconds" in point else {}
            shown = [key for key in ("merged", "ensemble", "alone", "share") if key in point]
            print(at, label, {key: round(point[key], 3) for key in shown})
    return by_shards, by_size


def draw(results, path):
    from matplotlib.figure import Figure

    labels = {"merged": "MergedShards", "ensemble": "SISA's ensemble", "alone": "One shard alone"}
    units = {"lm": "Language model: test loss", "classifier": "Classifier: test error (%)"}
    figure = Figure(figsize=(9, 2.6 * (len(results) + 1)), layout="constrained")
    *rows, costs = figure.subplots(len(results) + 1, 2, sharex="col", sharey="row")
    grids = np.arange(1, 33), np.arange(1, 101)
    requests = [(count, SLICES, 1) for count in grids[0]], [(SHARDS, SLICES, m) for m in grids[1]]
    for axes, grid, each in zip(costs, grids, requests, strict=True):
        axes.loglog(grid, [expected_merged_cost(*request) for request in each], label="MergedShards")
        axes.loglog(grid, [expected_cost(*request) for request in each], label="SISA")
        axes.loglog(grid, [expected_merged_cost(*request) / request[0] for request in each], label="One shard alone")
        axes.axhline(1, color="gray", linestyle="--")
    for (name, columns), row, marker in zip(results.items(), rows, "os", strict=False):
        row[0].set_ylabel(units[name])
        for axes, cost, points in zip(row, costs, columns, strict=True):
            at = sorted(points)
            for key, label in labels.items():
                axes.plot(at, [points[x][key] for x in at], "o-", label=label)
            axes.axhline(columns[0][1]["merged"], color="gray", linestyle="--", label="One adapter, one pass")
            shares = {x: points[x]["share"] for x in at if "share" in points[x]}
            cost.plot(list(shares), list(shares.values()), f"k{marker}", mfc="none", label=f"Timed: {TASKS[name].name}")
    for axes, ticks, label in zip(
        costs, ((1, 2, 4, 8, 16, 32), (1, 3, 10, 30, 100)), ("Shards", "People in a request"), strict=True
    ):
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xlabel(label)
    for axes in figure.axes:
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    costs[0].set_ylabel("Cost, as a share of retraining")
    rows[0][0].legend(fontsize="small")
    costs[1].legend(fontsize="small", title=f"Formulas: {SHARDS} shards, {SLICES} slices", title_fontsize="small")
    figure.savefig(path, dpi=100)
    print(f"plot: {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help="lm or classifier; by default both")
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="the folder of data.noun")
    parser.add_argument("--results", type=Path, default=Path("checkpoints/merged"), help="delete it to measure again")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - TASKS.keys():
        parser.error(f"unknown tasks: {sorted(unknown)}")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning[.]")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":  # or every step would map its logits' memory anew, on either side
        for option, value in ((-4, 0), (-1, 2**31 - 1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    names = arguments.tasks or TASKS
    results = {name: study(name, Runs(TASKS[name], arguments.wordnet, arguments.results / name)) for name in names}
    draw(results, arguments.results / "merged.png")


if __name__ == "__main__":
    main()
