"""Small models, data and Trainers that the tests share."""

import multiprocessing
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.store import checkpoints

ROOT = Path(__file__).parents[1]
FEATURES, CLASSES = 6, 3


class People(Dataset):
    """Rows named p0, p1, ..., whose values depend on their number alone. Reading an `erased` one is an error."""

    def __init__(self, numbers=range(48), erased=()):
        self.numbers = list(numbers)
        self.names = [f"p{number}" for number in self.numbers]
        self.erased = set(erased)
        self.read = []

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index]
        assert number not in self.erased, f"row {number} was read after it was erased"
        self.read.append(number)
        return _values(number, torch.get_default_dtype()).clone(), number % CLASSES


@cache
def _values(number, dtype):
    with torch.inference_mode(False):
        values = torch.randn(FEATURES, dtype=dtype, generator=torch.Generator().manual_seed(number)) / 2
        values[number % CLASSES] += 2
    return values


class Net(L.LightningModule):
    """A user's own module, which knows nothing of this library."""

    def __init__(self, width=16, norm=False):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(FEATURES, width), middle, nn.ReLU(), nn.Linear(width, CLASSES))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def loader(dataset=None, **options):
    return DataLoader(People() if dataset is None else dataset, **{"batch_size": 8} | options)


def trainer_for(*callbacks, namespace=L.pytorch, **flags):
    """A stock Trainer, quiet unless told otherwise."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, namespace.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"max_epochs": 2, "accelerator": "cpu", "devices": 1, "enable_checkpointing": saves}
    return namespace.Trainer(callbacks=list(callbacks), **quiet | defaults | flags)


def fitted(method, model=None, data=None, *callbacks, **flags):
    """A Trainer and the model that it has trained."""
    trainer, model = trainer_for(method, *callbacks, **flags), Net() if model is None else model
    trainer.fit(model, loader() if data is None else data)
    return trainer, model


def state_of(model):
    return {name: tensor.detach().clone() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}


def same_bits(first, second):
    first, second = (state_of(side) if isinstance(side, nn.Module) else side for side in (first, second))
    return first.keys() == second.keys() and all(
        first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first
    )


def files_in(folder):
    """The contents of every file under a folder, but for its lock."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"}


def flip(path, place, bits):
    """Flip some bits of one byte of a file. Doing it again restores the file."""
    with Path(path).open("r+b") as file:
        file.seek(place)
        (byte,) = file.read(1)
        file.seek(place)
        file.write(bytes([byte ^ bits]))


def make_portable(folder):
    """Take this machine's path out of a lineage that is to be kept as a fixture."""
    for path in Path(folder).glob("clean-*.ckpt"):
        checkpoint = checkpoints.load(path)
        checkpoint[checkpoints.STAMP]["folder"] = path.parent.name
        checkpoints.save(path, checkpoint)
    Path(folder, "lock").unlink(missing_ok=True)


def in_child(function, *args):
    """Call a function in a forked process, and return its exit code, which is negative after a signal."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join(300)
    assert child.exitcode is not None, "the child hangs"
    return child.exitcode


def python(*args, **options):
    """Run a new interpreter that can import the tests, and return what it prints."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])  # which may hold other releases of the libraries
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout
