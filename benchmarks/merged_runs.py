"""Trainings for the benchmark of MergedShards. Each is kept on disk with its scores, and is not made again."""

import json
import math
import shutil
import time
from dataclasses import astuple, dataclass
from functools import cached_property

import lightning as L
import torch

from benchmarks.merged_tasks import PEOPLE, Data
from lightning_unlearn import MergedShards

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

    def __str__(self):
        return "rate {}, batch {}, epochs {}, shards {}, slices {}, people {}".format(*astuple(self))


def timed(work):
    """The seconds of CPU time that it takes."""
    started = time.process_time()
    work()
    return time.process_time() - started


def trainable(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters() if tensor.requires_grad}


class Runs:
    def __init__(self, task, wordnet, folder):
        self.task, self.wordnet, self.folder = task, wordnet, folder
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "results.json"
        self.results = json.loads(self._file.read_text()) if self._file.exists() else {}

    @cached_property
    def data(self):
        return Data(self.task, self.wordnet)

    def kept(self, label, measure):
        if label not in self.results:
            self.results[label] = measure()
            self._file.write_text(json.dumps(self.results, indent=1))
            print(f"{label}: {self.results[label]}", flush=True)
        return self.results[label]

    def model(self, rate=0.0):
        L.seed_everything(0, verbose=False)
        return self.task(rate).eval()  # dropout costs time, and a few passes do not overfit

    def trainer(self, setting, dirpath=None, scale=1.0):
        options = {"shards": setting.shards, "slices": setting.slices, "scale": scale, "dirpath": dirpath}
        callbacks = [MergedShards(ids="person", **options)] if setting.shards else []
        flags = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "accelerator": "cpu"}
        return L.Trainer(max_epochs=setting.epochs, callbacks=callbacks, **flags, **QUIET)

    def lineage(self, setting):
        return self.folder / str(setting)

    def seconds(self, setting):
        """Of its `fit`. It leaves the trained tensors of each shard, or of the baseline, in a file."""

        def fit():
            model, lineage = self.model(setting.rate), self.lineage(setting)
            shutil.rmtree(lineage, ignore_errors=True)
            trainer, loader = self.trainer(setting, lineage), self.data.loader(setting.batch_size, setting.people)
            seconds = timed(lambda: trainer.fit(model, loader))
            lasts = [max(shard.glob("*.pt")) for shard in sorted(lineage.glob("state/shard-*"))]
            members = [torch.load(path)["snapshot"]["weights"] for path in lasts] or [trainable(model)]
            torch.save(members, f"{lineage}.pt")
            return seconds

        return self.kept(f"{setting}: seconds", fit)

    def members(self, setting):
        self.seconds(setting)
        return torch.load(f"{self.lineage(setting)}.pt")

    def base(self, split):
        return self.kept(f"base: {split}", lambda: self.score(self._start, split))

    def merged(self, setting, split, scale=1.0):
        """The score of the baseline, or of the merged shards at any scale."""

        def measure():
            members, start = self.members(setting), self._start
            means = {name: torch.stack([member[name] for member in members]).mean(0) for name in start}
            return self.score({name: start[name] + scale * (means[name] - start[name]) for name in start}, split)

        return self.kept(f"{setting}: {split} at scale {scale}", measure)

    def apart(self, setting, split):
        """The scores of the same shards as SISA's ensemble, and of one alone, as the mean over all."""

        def measure():
            each = torch.stack([self._log_probabilities(member, split) for member in self.members(setting)])
            alone = [self.data.score(one, split) for one in each]
            ensemble = self.data.score(each.logsumexp(0) - math.log(len(each)), split)
            return {"ensemble": ensemble, "alone": sum(alone) / len(alone), "best alone": min(alone)}

        return self.kept(f"{setting}: {split} apart", measure)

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
