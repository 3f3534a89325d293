"""Run by test_distributed.py. Lightning leaves each rank a share of the cores, and sums round by their number."""

import os
from pathlib import Path

import torch

from tests.methods.sharded.common import Member, bits, fit, loader, without


class Counting(Member):
    """Makes the number of threads show in the weights, whatever this machine's kernels do."""

    def on_train_start(self):
        self.net[0].bias.data += torch.get_num_threads()
        Path("busy").mkdir()  # fails if the other rank is using the cores too

    def on_train_end(self):
        Path("busy").rmdir()


if __name__ == "__main__":
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(threads := max(2, os.cpu_count()))
    options = {"factory": Counting, "sisa": {"threads": None, "slices": 1}, "max_epochs": 1}
    model, trainer = fit(Path("ranks"), strategy="ddp", devices=2, **options)
    assert trainer.unlearn(["p0"]).parameters["threads"] == threads
    torch.distributed.destroy_process_group()
    if trainer.is_global_zero:
        torch.set_num_threads(threads)
        assert bits(model) == bits(fit(Path("alone"), loader(without(["p0"])), **options)[0])
