"""Run by test_distributed.py on two ranks. Each rank writes what it ends with."""

import math
import os
import sys

import pytest
import torch
from lightning.pytorch import seed_everything

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from tests.support import Net, People, loader, state_of, trainer_for


def main(strategy, accelerator="cpu"):
    seed_everything(0)
    flags = {"strategy": strategy, "devices": 2, "accelerator": accelerator}
    method = NoisyFinetune(epsilon=1.0, delta=1e-5, anchor="zero", recovery_epochs=0, steps=4)
    trainer, model = trainer_for(method, **flags), Net(2000, norm=True)
    trainer.fit(model, loader())
    rank, again = trainer.global_rank, {}
    if strategy == "ddp_spawn":
        again = {"train_dataloaders": loader(People(erased={1}))}
    else:
        with pytest.raises(UnlearningError, match="different requests"):
            trainer.unlearn([rank])
        with pytest.raises(UnlearningError, match="never trained on"):
            trainer.unlearn([99 * rank])
    first = trainer.unlearn([1], **again)
    first.verify(model)
    noise = torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).std().item()
    ends = {"first": first.to_json(), "noise": noise / (first.parameters["noise_scale"] * math.sqrt(4))}
    ends["noisy"] = state_of(model)
    if strategy != "ddp_spawn":
        second = trainer_for(Retrain(), **flags).unlearn(
            [2], model=model, train_dataloaders=loader(People(erased={1, 2}))
        )
        second.verify(model)
        ends |= {"second": second.to_json(), "retrained": state_of(model)}
    torch.save(ends, f"rank{rank}.pt")
    trainer.strategy.barrier()


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    main(*sys.argv[1:])
