"""Run by test_distributed.py on two ranks. Each rank writes what it ends with."""

import os
import sys
from pathlib import Path

import torch

from lightning_unlearn import Newton, Ridge
from tests.methods.heads.runs import TARGET, people_probe
from tests.support import loader, state_of, trainer_for


def main(strategy):
    ends = {}
    for callback in (Ridge(ids="names"), Newton(**TARGET, weight_decay=0.01, ids="names")):
        trainer, model = trainer_for(callback, strategy=strategy, devices=2), people_probe()
        trainer.fit(model, loader())
        trainer.unlearn(["p1"])
        certificate = trainer.unlearn(["p2", "p40"])
        certificate.verify(model)
        ends[callback.name] = certificate.to_json(), state_of(model)
    torch.save(ends, Path(f"rank{trainer.global_rank}.pt"))
    trainer.strategy.barrier()


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    main(*sys.argv[1:])
