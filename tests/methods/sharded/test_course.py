"""A shard takes its slices in order, under one schedule that no later slice has a part in."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.methods.sharded.placement import place
from tests.methods.sharded.merging import trainer

NAMES = [f"p{number}" for number in range(200)]
PLACES = place(as_ids(NAMES), 1, 3, 0)[1]
SLICES = [[number for number in range(200) if PLACES[number] == part][:8] for part in range(3)]
LENGTHS = {
    "estimate": lambda self: self.trainer.estimated_stepping_batches,
    "loader": lambda self: len(self.train_dataloader()) * self.trainer.max_epochs,
    "max_steps": lambda self: self.trainer.max_steps,
    "max_epochs": lambda self: self.trainer.max_epochs,
}


class Numbers(list):
    @property
    def names(self):
        return [NAMES[number] for number in self]


def steps_of(folder, slices, length="estimate", **flags):
    """Each step's rows, rate and number."""
    steps = []

    class Recorder(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            steps.append((batch.tolist(), self.optimizers().param_groups[0]["lr"], self.global_step))
            return self.weight * 1

        def configure_optimizers(self):
            optimizer, total = torch.optim.SGD(self.parameters(), 1.0), LENGTHS[length](self)
            interval = "epoch" if length == "max_epochs" else "step"
            return [optimizer], [{"scheduler": LambdaLR(optimizer, lambda at: 1 - at / total), "interval": interval}]

    rows = Numbers(number for part in slices for number in part)
    trainer(folder, {"shards": 1}, **flags).fit(Recorder(), DataLoader(rows, 4))
    return steps


def rows_of(steps):
    return sorted(row for rows, _, _ in steps for row in rows)


def test_one_pass_reads_each_row_once_and_a_later_slice_changes_no_earlier_step(tmp_path):
    steps = steps_of(tmp_path / "a", SLICES)
    assert [rows_of(steps[at : at + 2]) for at in (0, 2, 4)] == SLICES and len(steps) == 6
    assert steps_of(tmp_path / "b", [*SLICES[:2], SLICES[2][:2]])[:4] == steps[:4]


def test_further_epochs_draw_on_the_earlier_slices_too(tmp_path):
    steps = steps_of(tmp_path, SLICES, max_epochs=3)
    assert rows_of(steps[6:8]) == SLICES[1] and rows_of(steps[8:12]) == sorted(SLICES[0] + SLICES[1])


@pytest.mark.parametrize(
    ("length", "flags"),
    [("estimate", {}), ("loader", {}), ("max_steps", {"max_epochs": -1, "max_steps": 12}), ("max_epochs", {})],
)
def test_a_schedule_runs_once_through_all_stages(tmp_path, length, flags):
    steps = steps_of(tmp_path, SLICES, length, **{"max_epochs": 2} | flags)
    expected = [1] * 6 + [0.5] * 6 if length == "max_epochs" else [1 - step / 12 for step in range(12)]
    assert [rate for _, rate, _ in steps] == pytest.approx(expected)
    assert [number for _, _, number in steps] == list(range(12))
