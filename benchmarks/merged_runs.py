"""Trainings for the benchmark of MergedShards. Each is kept on disk with its scores, and is not made again."""

import json
import math
import shutil
import tempfile
import time
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.merged_tasks import PEOPLE, Data
from lightning_unlearn import MergedShards
from lightning_unlearn.audit import audit_exposure
from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.methods.sharded.placement import Layout, place
from lightning_unlearn.methods.sharded.recipe import Budget

FLAGS = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "accelerator": "cpu"}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


@dataclass(frozen=True)
class Setting:
    """One training. Without `shards` it is the baseline: one adapter on all rows, with no callback."""

    rate: float
    batch_size: int
    epochs: int
    shards: int = 0
    slices: int = 0
    people: int = PEOPLE
    head: int = 1
    mixed: bool = False
    beta: float = 0.999

    def __str__(self):
        text = "rate {}, batch {}, epochs {}, shards {}, slices {}, people {}".format(*astuple(self))
        text += f", head {self.head}" * (self.head != 1) + f", beta {self.beta}" * (self.beta != 0.999)
        return text + ", mixed" * self.mixed


def timed(work):
    """The seconds of CPU time that it takes."""
    started = time.process_time()
    work()
    return time.process_time() - started


def trainable(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters() if tensor.requires_grad}


def last_stages(lineage):
    paths = [max(shard.glob("*.pt")) for shard in sorted(lineage.glob("state/shard-*"))]
    return [torch.load(path)["snapshot"]["weights"] for path in paths]


class Runs:
    def __init__(self, task, wordnet, folder):
        self.task, self.wordnet, self.folder = task, wordnet, folder
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "results.json"
        self.results = self._stored()

    def _stored(self):
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    @cached_property
    def data(self):
        return Data(self.task, self.wordnet)

    def kept(self, label, measure):
        if label not in self.results:
            found = measure()
            self.results = self._stored() | {label: found}  # another process may have added some
            self._file.write_text(json.dumps(self.results, indent=1))
            print(f"{label}: {self.results[label]}", flush=True)
        return self.results[label]

    def model(self, rate=0.0, head=1, beta=0.999):
        L.seed_everything(0, verbose=False)
        return self.task(rate, head, beta).eval()  # dropout costs time, and a few passes do not overfit

    def trainer(self, setting, dirpath=None, scale=1.0):
        options = {"shards": setting.shards, "slices": setting.slices, "scale": scale, "dirpath": dirpath}
        callbacks = [MergedShards(ids="person", **options)] if setting.shards else []
        return L.Trainer(max_epochs=setting.epochs, callbacks=callbacks, **FLAGS, **QUIET)

    def loader(self, setting):
        return self.data.loader(setting.batch_size, setting.people, setting.mixed)

    def lineage(self, setting):
        return self.folder / str(setting)

    def seconds(self, setting):
        """Of its `fit`. It leaves the trained tensors of each shard, or of the baseline, in a file."""

        def fit():
            model, lineage = self.model(setting.rate, setting.head, setting.beta), self.lineage(setting)
            shutil.rmtree(lineage, ignore_errors=True)
            trainer, loader = self.trainer(setting, lineage), self.loader(setting)
            seconds = timed(lambda: trainer.fit(model, loader))
            torch.save(last_stages(lineage) or [trainable(model)], f"{lineage}.pt")
            return seconds

        return self.kept(f"{setting}: seconds", fit)

    def members(self, setting):
        self.seconds(setting)
        return torch.load(f"{self.lineage(setting)}.pt")

    def base(self, split):
        return self.kept(f"base: {split}", lambda: self.score(self._start, split))

    def merged(self, setting, split, scale=1.0):
        """The score of the baseline, or of the merged shards at any scale."""
        label = f"{setting}: {split} at scale {scale}"
        return self.kept(label, lambda: self.score(self._mean(self.members(setting), scale), split))

    def apart(self, setting, split):
        """The scores of the same shards as SISA's ensemble, and of one alone, as the mean over all."""
        return self.kept(f"{setting}: {split} apart", lambda: self._apart(self.members(setting), split))

    def requests(self, setting, scale, count):
        """Whole `unlearn` calls, one after another, for `count` people who come evenly from the shards and slices."""

        def measure():
            with self._serving(setting, scale) as (forget, people, _):
                shards, slices = place(as_ids(people), setting.shards, setting.slices, 0)
                parts = ((2 * np.arange(count) + 1) * setting.slices) // (2 * count)
                cells = [(shards == number % setting.shards) & (slices == part) for number, part in enumerate(parts)]
                return [forget([people[cell.argmax()]]) for cell in cells]

        return self.kept(f"{setting}: {count} requests", measure)

    def steps_by_person(self, setting):
        """What a request for each person alone would replay."""
        people, rows = np.unique(self.loader(setting).dataset.person, return_counts=True)
        shards, slices = place(as_ids(people.tolist()), setting.shards, setting.slices, 0)
        counts = np.zeros((setting.shards, setting.slices), int)
        np.add.at(counts, (shards, slices), rows)
        budget, steps = Budget(setting.epochs, -1, 1.0, setting.batch_size, 1, None, None), []
        for shard, part, own in zip(shards, slices, rows, strict=True):
            left = counts[shard] - own * (np.arange(setting.slices) == part)
            stages = budget.in_order(left.tolist(), setting.shards)
            steps.append(sum(stage.steps for number, stage in stages.items() if number >= part))
        return steps

    def request_for(self, setting, scale, size, split):
        """One call for `size` people, picked at random, with the scores that it leaves."""

        def measure():
            with self._serving(setting, scale) as (forget, people, lineage):
                cost = forget(np.random.default_rng(size).choice(people, size, replace=False).tolist())
                members = last_stages(lineage)
            return cost | self._apart(members, split) | {"merged": self.score(self._mean(members, scale), split)}

        return self.kept(f"{setting}: request for {size}", measure)

    def disk(self, setting):
        """The megabytes of each kind of file in the folder after `fit`, beside those of the model's tensors."""

        def measure():
            self.seconds(setting)
            patterns = {"base": "frozen-*", "stages": "state/shard-*/*", "start and sum": "state/*.pt", "all": "**/*.*"}
            files = {
                kind: [p for p in self.lineage(setting).glob(text) if p.is_file()] for kind, text in patterns.items()
            }
            sizes = {kind: sum(path.stat().st_size for path in paths) for kind, paths in files.items()}
            sizes["model"] = sum(tensor.nbytes for tensor in self._scorer.parameters())
            sizes["adapter"] = sum(tensor.nbytes for tensor in self._start.values())
            return {kind: size / 1e6 for kind, size in sizes.items()}

        return self.kept(f"{setting}: disk", measure)

    def latency(self, baseline, setting):
        """The seconds to score a few rows, as the least of five turns."""

        def measure():
            members, batch = self.members(setting), self.task.collate(self.data.held_out["test"][-8:])
            sides = {"baseline": self.members(baseline), "merged": [self._mean(members, 1.0)], "ensemble": members}

            def seconds(state):
                self._scorer.load_state_dict(state, strict=False)
                with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                    return timed(lambda: self._scorer(batch))

            turns = [{side: sum(map(seconds, states)) for side, states in sides.items()} for _ in range(5)]
            return {side: min(turn[side] for turn in turns) for side in sides}

        return self.kept(f"{setting}: latency", measure)

    def exposure(self, rate, skipping):
        """The language model's audit, on 8 people. With `skipping`, a request takes its shard for unchanged."""

        def losses(model, batch):
            rows = (batch["position_ids"][0] == 0).cumsum(0) - 1
            return -torch.zeros(rows[-1] + 1).index_add(0, rows, model.log_probabilities(batch))

        def measure():
            tokenizer = AutoTokenizer.from_pretrained(self.task.pretrained)
            with mock.patch.object(Layout, "digest", lambda *_: "") if skipping else nullcontext():
                report = audit_exposure(
                    MergedShards(shards=2, slices=1, ids="person"),
                    lambda: self.task(rate, 1, 0.999).eval(),
                    self.data.loader(16, people=8),
                    lambda text: (tokenizer(text)["input_ids"], 0),
                    trainer={"max_epochs": 1, **FLAGS},
                    candidates=16,
                    copies=(16, 64),
                    loss=losses,
                    seed=0,
                )
            return str(report)

        return self.kept(f"exposure{', skipping' * skipping}", measure)

    @contextmanager
    def _serving(self, setting, scale):
        self.seconds(setting)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            lineage = shutil.copytree(self.lineage(setting), Path(scratch, "lineage"))
            model, loader = self.model(setting.rate, setting.head, setting.beta), self.loader(setting)
            trainer = self.trainer(setting, lineage, scale)
            trainer.fit(model, loader)  # it finds every stage, and merges them at this scale

            def forget(people):
                seconds = timed(lambda: trainer.unlearn(people))
                return trainer.callbacks[0].cost | {"seconds": seconds}

            yield forget, sorted(set(loader.dataset.person)), lineage

    def _mean(self, members, scale):
        means = {name: torch.stack([member[name] for member in members]).mean(0) for name in self._start}
        return {name: start + scale * (means[name] - start) for name, start in self._start.items()}

    def _apart(self, members, split):
        each = torch.stack([self._log_probabilities(member, split) for member in members])
        alone = [self.data.score(one, split) for one in each]
        ensemble = self.data.score(each.logsumexp(0) - math.log(len(each)), split)
        return {"ensemble": ensemble, "alone": sum(alone) / len(alone), "best alone": min(alone)}

    def score(self, state, split):
        return self.data.score(self._log_probabilities(state, split), split)

    @cached_property
    def _scorer(self):
        return self.model()

    @cached_property
    def _start(self):
        return trainable(self.model())

    def _log_probabilities(self, state, split):
        self._scorer.load_state_dict(state, strict=False)
        return self.data.log_probabilities(self._scorer, split)
