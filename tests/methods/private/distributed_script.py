"""Run by test_distributed.py on two ranks, with secret keys. Each rank writes what it ends with."""

import os
import sys

import torch

from lightning_unlearn import Langevin, PrivateTraining
from tests.methods.private.problems import BUDGET, Classifier, Quadratic, flat, loader
from tests.support import trainer_for


def main(accelerator):
    def run(model, method, forget, batch_size, steps):
        flags = {"strategy": "ddp", "devices": 2, "accelerator": accelerator, "accumulate_grad_batches": 2}
        trainer = trainer_for(method, max_epochs=-1, max_steps=steps, **flags)
        trainer.fit(model, loader(batch_size))
        served = list(getattr(model, "served", ()))  # the request resets it
        certificate = trainer.unlearn(forget)
        certificate.verify(model)
        return {"certificate": certificate.to_json(), "weights": flat(model).cpu(), "served": served}

    ends = {
        "private": run(Quadratic(), PrivateTraining(**BUDGET), [0], batch_size=1, steps=12),
        "langevin": run(Quadratic(), Langevin(**BUDGET, expected_forget=2), [0, 1, 2], batch_size=1, steps=12),
        "classifier": run(Classifier(), PrivateTraining(**BUDGET), [0], batch_size=5, steps=30),
    }
    torch.save(ends, f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    main(*sys.argv[1:])
