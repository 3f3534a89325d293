"""Train the model of a config with its unlearning method. The model and the config are kept for `unlearn`."""

import shlex
from collections.abc import Sequence

from jsonargparse import ArgumentParser
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn._lightning.trainers import loading_options
from lightning_unlearn.cli.configured import LATEST, Configured, latest_checkpoint, trained_checkpoint
from lightning_unlearn.cli.stops import between_batches, unfinished_exits
from lightning_unlearn.engine.checks import method_of
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.store.checkpoints import Stamp

CONFIG_FILE = "fit-config.yaml"


def _declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt-path", type=str | None, help=f"go on from this checkpoint: a file, 'last', or the folder's '{LATEST}'"
    )


def main(words: Sequence[str]) -> int:
    """Parse the options and train."""
    cli = Configured("fit", __doc__, words, _declare)
    method, weights_only = cli.method(), cli.config.weights_only
    folder, checkpoint = method.given_dirpath, cli.checkpoint(cli.config.ckpt_path)
    # Lightning takes "last" for a new start if it finds no such checkpoint.
    if checkpoint in (None, "last") and folder is not None and latest_checkpoint(folder) is not None:
        raise UnlearningError(
            f"{folder} holds a trained model already. To train it further, pass `--ckpt-path {LATEST}` or a "
            "checkpoint's file. To train another, pass a new folder as `--method.dirpath`."
        )
    if not cli.trainer.fast_dev_run:  # type: ignore[attr-defined]
        config = cli.config.clone()
        config.ckpt_path = config.weights_only = None  # a later request must not start from this run's start
        callbacks_of(cli.trainer).append(_Keep(cli.parser.dump(config, skip_none=False)))
    loading = loading_options(cli.trainer, weights_only)
    with unfinished_exits(), between_batches(lambda: not method.own_loop):
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, **loading)
    return 0


class _Keep(Callback):
    """Leaves the config and the final model in the lineage's folder. Under spawn, only the ranks know that folder."""

    def __init__(self, config: str) -> None:
        self.config, self.trained = config, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.trained = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder, stamp = method_of(trainer).dirpath, Stamp.of(pl_module)
        if not self.trained or folder is None or stamp is None:
            return
        path = trained_checkpoint(folder, stamp.requests)
        trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:
            with atomic_write(folder / CONFIG_FILE) as file:
                file.write(self.config.encode())
            print(f"The model is {path}. To forget rows:")
            print(f"  lightning-unlearn unlearn --config {shlex.quote(str(folder / CONFIG_FILE))} --forget FILE")
