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
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.merged_runs import Runs, Setting
from benchmarks.merged_tasks import TASKS
from lightning_unlearn.accounting.sharding import expected_cost, expected_merged_cost


@dataclass(frozen=True)
class Study:
    """What is tried for one task. A pilot may have fewer shards than the headline, of about the same size."""

    baselines: tuple[Setting, ...]
    pilots: tuple[Setting, ...]
    shards: int
    slices: int
    scales: tuple[float, ...]
    other_shards: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


STUDIES = {
    "lm": Study(
        baselines=(Setting(2e-3, 16, 1), Setting(6e-3, 16, 1)),
        pilots=tuple(Setting(rate, 16, 1, 2, 2, people=150) for rate in (2e-3, 6e-3, 1.2e-2)),
        shards=7,
        slices=8,
        scales=(1.0, 1.05, 1.1),
    ),
    "classifier": Study(
        baselines=(Setting(3e-3, 32, 1), Setting(1e-2, 32, 1), Setting(3e-3, 32, 1, head=5)),
        pilots=(Setting(5e-3, 32, 1, 8, 4), Setting(1e-2, 32, 1, 8, 4), Setting(3e-3, 32, 1, 8, 8, head=20)),
        shards=8,
        slices=4,
        scales=(1.0, 1.5),
        other_shards=(2, 4, 16, 32),
        sizes=(10, 100),
    ),
}


def scores(runs, setting, scales):
    """On the test rows, at the scale that is best on validation."""
    scale = min(scales, key=lambda scale: runs.merged(setting, "validation", scale))
    return {"scale": scale, "merged": runs.merged(setting, "test", scale), **runs.apart(setting, "test")}


def seconds_for_one(runs, setting, scale):
    """The mean over all people, from a line through timed requests' seconds against their steps."""
    timed = runs.requests(setting, scale, 4)
    line = np.polynomial.Polynomial.fit(*([cost[name] for cost in timed] for name in ("steps", "seconds")), 1)
    return float(line(np.mean(runs.steps_by_person(setting))))


def study(name, runs):
    """Print a task's figures, and return its points by shards and by request size."""
    plan = STUDIES[name]
    baseline = min(plan.baselines, key=lambda setting: runs.merged(setting, "validation"))
    pilot = min(plan.pilots, key=lambda setting: runs.merged(setting, "validation"))
    setting = Setting(pilot.rate, pilot.batch_size, pilot.epochs, plan.shards, plan.slices, head=pilot.head)
    whole, retraining, found = runs.merged(baseline, "test"), runs.seconds(baseline), scores(runs, setting, plan.scales)
    seconds = seconds_for_one(runs, setting, found["scale"])
    print(f"\n{runs.task.name}\nbaseline ({baseline}): {whole:.3f} in {retraining:.0f} s\n{setting}: {found}")
    print(f"fit: {runs.seconds(setting):.0f} s. One person: {seconds:.1f} s, {retraining / seconds:.1f} times faster")
    if name == "lm":
        base = runs.base("test")
        print(f"base: {base:.3f}. Share of the gain: {(base - found['merged']) / (base - whole):.1%}")
        print(f"latency: {runs.latency(baseline, setting)}\nmegabytes: {runs.disk(setting)}")
        print(runs.exposure(setting.rate, skipping=False), runs.exposure(setting.rate, skipping=True), sep="\n")
    else:
        print(f"rows dealt to people at random: {scores(runs, replace(setting, mixed=True), plan.scales)}")

    found["share"] = seconds / retraining
    by_shards = {1: dict.fromkeys(("merged", "ensemble", "alone"), whole), plan.shards: found}
    by_shards |= {count: scores(runs, replace(setting, shards=count), plan.scales) for count in plan.other_shards}
    by_size = {1: found} | {size: runs.request_for(setting, found["scale"], size, "test") for size in plan.sizes}
    by_size = {size: {"share": point.get("seconds", 0) / retraining} | point for size, point in by_size.items()}
    for label, points in (("shards", by_shards), ("people", by_size)):
        for at, point in sorted(points.items()):
            print(
                at,
                label,
                {key: round(point[key], 3) for key in ("merged", "ensemble", "alone", "share") if key in point},
            )
    return by_shards, by_size


def draw(results, path):
    from matplotlib.figure import Figure

    labels = {"merged": "MergedShards", "ensemble": "SISA's ensemble", "alone": "One shard alone"}
    units = {"lm": "Language model: test loss", "classifier": "Classifier: test error (%)"}
    figure = Figure(figsize=(9, 2.6 * (len(results) + 1)), layout="constrained")
    *rows, costs = figure.subplots(len(results) + 1, 2, sharex="col", sharey="row")
    plan = STUDIES[list(results)[-1]]
    grids = np.arange(1, 33), np.arange(1, 101)
    requests = [(count, plan.slices, 1) for count in grids[0]], [(plan.shards, plan.slices, m) for m in grids[1]]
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
            axes.axhline(columns[0][1]["merged"], color="gray", linestyle="--", label="One adapter on all rows")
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
    costs[1].legend(
        fontsize="small", title=f"Formulas: {plan.shards} shards, {plan.slices} slices", title_fontsize="small"
    )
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
