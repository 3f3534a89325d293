"""Audits of every shipped method, and of methods broken on purpose, on scikit-learn's digits.

    python -m benchmarks.audit [--game many_runs] [--only TEXT ...] [--results FILE]

Each audit is appended to the results file as it ends, and one that is there already is not run again.
"""

import json
import statistics
import warnings
import zlib
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import asdict
from pathlib import Path

from benchmarks.audit_subjects import BROKEN, SHIPPED
from lightning_unlearn.audit import audit

RUNS = {"fit": 20, "decoy": 40}  # enough for a perfect attack to refute ε = 1
# About 100 trainings each, so NoisyFinetune and Langevin run in their cheaper settings.
IN_MANY_RUNS = (
    *("Ridge", "NearestCentroid", "NaiveBayes", "Newton", "DescentToDelete", "CertifiedRemoval", "Retrain", "SISA"),
    *("NoisyFinetune, zero anchor, no recovery", "Langevin on a probe", "PrivateTraining"),
    *("Doing nothing", "Newton, no noise", "DescentToDelete, no noise"),
)


def one_audit(game, name, row, repeat):
    options = {} if game == "one_run" else {"runs": RUNS[row.reference], "reference": row.reference}
    seed = zlib.crc32(f"{game} {name} {repeat}".encode())  # so that no two audits share their coins
    with row.fault():
        report = audit(**row.arguments(), **options, shadows=0, seed=seed, progress=False)
    played, unlearned = report.games[game], report.comparison.models["unlearned"]
    return {
        **{"game": game, "name": name, "repeat": repeat, "verdict": report.verdict},
        **{"epsilon": played.epsilon, "accuracy": unlearned.test_accuracy, "plain": played.plain_control},
        **{"guesses": played.attack.guesses, "correct": played.attack.correct, "bound": played.attack.bound},
        **{"control": played.control.bound, "caught": played.has_power, "again": played.other_try is not None},
        "by": [key for key, test in {**report.games, "noise": report.noise}.items() if test and test.refutes],
        "noise": report.noise and asdict(report.noise),
    }


def line(name, audits):
    def total(key):
        return sum(found[key] for found in audits)

    bounds = [found["bound"] for found in audits]
    refuted = sum(found["verdict"] == "refuted" for found in audits)
    by = ", ".join(dict.fromkeys(key.replace("_", " ") for found in audits for key in found["by"]))
    cells = [
        f"{audits[0]['epsilon']:.3g}",
        f"{total('accuracy') / len(audits):.0%}",
        f"{total('correct')} of {total('guesses')}",
        f"{statistics.median(bounds):.1f} ({min(bounds):.1f} to {max(bounds):.1f})" if max(bounds) else "0",
        f"{refuted} of {len(audits)}" + (f", by {by}" if by else ""),
        f"{total('caught')} of {len(audits)}" + (f", {total('plain')} plain" if total("plain") else ""),
    ]
    return f"| {' | '.join([name, *cells])} |"


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--game", choices=("one_run", "many_runs"), default="one_run")
    parser.add_argument("--repeats", type=int, help="by default 5 of the one-run audit, and 1 of the other")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose names hold one of these")
    parser.add_argument("--results", type=Path, default=Path("checkpoints/audit.jsonl"))
    arguments = parser.parse_args()
    game, results = arguments.game, arguments.results
    rows = SHIPPED | BROKEN
    if game == "many_runs":
        rows = {name: rows[name] for name in IN_MANY_RUNS}
    saved = [json.loads(text) for text in results.read_text().splitlines()] if results.exists() else []
    warnings.simplefilter("ignore")
    print("| Method | Claimed ε | Test accuracy | Right guesses | Lower bound | Refuted | Control caught |")
    for name, row in rows.items():
        if not any(text in name for text in arguments.only):
            continue
        audits = [found for found in saved if (found["game"], found["name"]) == (game, name)]
        for repeat in range(len(audits), arguments.repeats or (5 if game == "one_run" else 1)):
            audits.append(one_audit(game, name, row, repeat))
            with results.open("a") as file:
                print(json.dumps(audits[-1]), file=file)
        print(line(name, audits), flush=True)


if __name__ == "__main__":
    main()
