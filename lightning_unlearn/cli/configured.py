"""For the commands that take a config: a Trainer, a model, its data and a method, built by LightningCLI."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule
from lightning.pytorch import Trainer as StockTrainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lightning_unlearn
from lightning_unlearn._namespaces import OLD, is_old, old_twin
from lightning_unlearn.cli.terminal import escape_complaints
from lightning_unlearn.engine.callback import UnlearningCallback
from lightning_unlearn.engine.checks import method_of
from lightning_unlearn.engine.trainer import Trainer
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.records.lineage import Lineage

LATEST = "latest"
_CLASS_PATH = re.compile(r"([\w.]+)\.(\w+)")
_OLD_FLAGS = ("--ckpt_path", "--print_config", "--request_id", "--trained_ids", "--weights_only")


class Configured(LightningCLI):
    """Parses a command's words and builds its objects. It runs nothing."""

    trainer: Trainer

    def __init__(
        self, command: str, description: str | None, words: Sequence[str], declare: Callable[[ArgumentParser], None]
    ) -> None:
        self._words, self._declare = list(map(_dashed, words)), declare
        if str(Path.cwd()) not in sys.path:  # as `python -m` does, so that a config can name the user's own modules
            sys.path.insert(0, str(Path.cwd()))
        for name in lightning_unlearn.__all__:  # so that `Ridge` will do for `lightning_unlearn.Ridge`
            getattr(lightning_unlearn, name)
        try:
            self._build(command, description, Trainer)
        except _OldClass:
            self.__class__ = old_twin(type(self))  # type: ignore[arg-type]
            self._build(command, description, old_twin(StockTrainer))

    def _build(self, command: str, description: str | None, trainer_class: type[StockTrainer]) -> None:
        super().__init__(
            trainer_class=trainer_class,
            save_config_callback=None,
            parser_kwargs={
                "prog": f"lightning-unlearn {command}",
                "usage": "%(prog)s --config FILE [options]",
                "description": description,
                "print_config": "--print-config",
            },
            run=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._declare(parser)
        parser.add_argument(
            "--weights-only", type=bool | None, help="false lets a checkpoint that you trust be unpickled"
        )
        super().add_default_arguments_to_parser(parser)
        parser.add_lightning_class_args(UnlearningCallback, "method", subclass_mode=True, required=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        escape_complaints(parser)
        if not is_old(self):
            vars(parser)["error"] = partial(_unless_old, parser.error)
        self.config = parser.parse_args(self._words)
        if self.config.get("method") is None:  # it may be among `trainer.callbacks` instead
            parser.callback_keys.remove("method")

    def before_instantiate_classes(self) -> None:
        member = self.config.model.get("init_args.factory")

        def ensemble(kind: type[ShardedModule], *args: Any, **options: Any) -> ShardedModule:
            if self.config.get("optimizer"):
                raise UnlearningError(
                    "The `optimizer` block would not reach a ShardedModule's members. Set it in their own arguments."
                )
            if member is not None and not isinstance(member, str):
                options["factory"] = _Member(member)
            return kind(*args, **options)

        # This also keeps LightningCLI from handing the ensemble's hyperparameters to each member as its own.
        self.parser.add_instantiator(ensemble, ShardedModule, prepend=True)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            cause = error
            while isinstance(cause.__cause__, ValueError):  # jsonargparse buries it in a dump of the whole block
                cause = cause.__cause__
            raise UnlearningError(str(cause)) from error

    def method(self) -> Any:
        """The config's one unlearning callback."""
        try:
            return method_of(self.trainer)
        except UnlearningError as error:
            raise UnlearningError(
                "The config needs exactly one unlearning method. Give it a `method` block, or an option such as "
                "`--method Retrain`, and list no other under `trainer.callbacks`."
            ) from error

    def folder(self) -> Path | None:
        """The lineage's folder, if it can be told without a checkpoint: `dirpath`, or where the config lies."""
        beside = (Path(config.absolute).parent for config in self.config.get("config") or ())
        return self.method().given_dirpath or next((path for path in beside if Lineage(path).ledger.exists()), None)

    def checkpoint(self, name: str | None) -> str | None:
        """The value of `--ckpt-path` as the Trainer takes it."""
        if name != LATEST:
            if name not in (None, "last", "best", "hpc") and ":" not in str(name) and not Path(str(name)).is_file():
                raise UnlearningError(f"There is no checkpoint {name}. Check `--ckpt-path`.")
            return name
        if (folder := self.folder()) is None:
            raise UnlearningError(
                "The method has no `dirpath`, so the model's folder is not known. Use the config that `fit` saved in "
                "that folder, or pass `--method.dirpath FOLDER` or `--ckpt-path FILE`."
            )
        if (path := latest_checkpoint(folder)) is None:
            raise UnlearningError(
                f"{folder} holds no checkpoint of a finished `fit` or request. Check `dirpath`, or pass "
                "`--ckpt-path FILE`, as for a model that was trained elsewhere."
            )
        return str(path)


class _OldClass(BaseException):
    """The config names a class of `pytorch_lightning`, so it needs the parser and the Trainer from there."""


def _unless_old(complain: Callable[..., None], message: str, *cause: Any) -> None:
    for module, name in _CLASS_PATH.findall(message):
        bases = getattr(getattr(sys.modules.get(module), name, None), "__mro__", ())
        if {base.__module__.partition(".")[0] for base in bases} & {"lightning", OLD} == {OLD}:
            raise _OldClass
    complain(message, *cause)


def _dashed(word: str) -> str:
    """An old spelling of a flag, whole or abbreviated, as the parser knows it. A config's keys keep the underscore."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if any(old.startswith(flag) for old in _OLD_FLAGS) else word


def trained_checkpoint(folder: Path, requests: int) -> Path:
    """Where `fit` leaves a model that has been through this many requests."""
    return folder / f"trained-{requests:04d}.ckpt"


def latest_checkpoint(folder: Path) -> Path | None:
    """The last of trained-0000, clean-0001, trained-0001 and so on. It goes by name: only rank 0 reads the ledger."""
    found = [path for kind in ("clean", "trained") for path in folder.glob(f"{kind}-*.ckpt")]
    numbered = [(int(number), path) for path in found if (number := path.stem.partition("-")[2]).isdecimal()]
    return max(numbered)[1] if numbered else None


@dataclass
class _Member:
    """Builds all of a member at each call. jsonargparse's own factory builds nested modules once, for all to share."""

    block: Any

    def __call__(self) -> LightningModule:
        parser = ArgumentParser(exit_on_error=False)
        parser.add_subclass_arguments(LightningModule, "member", fail_untyped=False)
        member: LightningModule = parser.instantiate(parser.parse_object({"member": self.block})).member
        return member
