"""What the user's loggers and progress bars get."""

import csv
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LearningRateMonitor, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_unlearn import NoisyFinetune
from tests.support import Net, fitted


class Talkative(Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.logger.experiment.add_scalar("direct", loss, self.global_step)
        return loss


def test_loggers_get_the_run_and_the_recovery_but_nothing_of_the_noisy_iterates():
    loggers = [TensorBoardLogger("board"), CSVLogger("table")]
    method = NoisyFinetune(epsilon=2.0, delta=1e-5, steps=5)
    trainer, _ = fitted(method, Talkative(norm=True), None, LearningRateMonitor(), logger=loggers, log_every_n_steps=1)
    certificate = trainer.unlearn([1])

    board = EventAccumulator(loggers[0].log_dir).Reload()
    for name, value in [("epsilon", 2), ("steps", 5), ("noise_scale", certificate.parameters["noise_scale"])]:
        assert board.Scalars(f"unlearn/{name}")[0].value == pytest.approx(value)
    assert board.Scalars("unlearn/seconds")[0].value > 0 and board.Scalars("unlearn/share_of_training")
    assert [event.step for event in board.Scalars("unlearn/progress")] == list(range(12, 17))
    assert [event.step for event in board.Scalars("train_loss")] == [*range(12), *range(17, 29)]
    assert len(board.Scalars("direct")) == 24
    assert not any("finite" in tag for tag in board.Tags()["scalars"])

    with Path(loggers[1].log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert sum(bool(row["train_loss"]) for row in rows) == 24 and rows[-1]["unlearn/epsilon"] == "2.0"


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_the_progress_bar_shows_the_noisy_steps(bar, capsys):
    if bar is RichProgressBar:
        pytest.importorskip("rich")
    trainer, _ = fitted(NoisyFinetune(epsilon=1.0, delta=1e-5, steps=17), None, None, bar(), enable_progress_bar=True)
    capsys.readouterr()
    trainer.unlearn([1])
    shown = capsys.readouterr().out
    assert "17/17" in shown and "6/6" in shown
