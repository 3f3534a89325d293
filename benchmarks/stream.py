"""What `Stream` costs: its samples per second beside the bare pipeline's, and its time and memory for many ids.

    python -m benchmarks.stream speed --data FOLDER
    python -m benchmarks.stream scale

Times are the CPU time of one process without loader workers. `scale` needs Linux.
"""

import argparse
import logging
import random
import resource
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.imagenet_recipe import WORK, write_files
from lightning_unlearn import Retrain, Stream
from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.data.stream import StreamSource
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.streaming import Streaming
from lightning_unlearn.records.history import Facts, History
from lightning_unlearn.records.idsets import union

FORGOTTEN, IMAGENET = 10_000, 1_281_167


def as_in_fit(loader: DataLoader, forgotten: list[str]) -> Iterator:
    """The batches that a fit gets: shards checked, forgotten ids dropped, and the others tallied."""
    run = Run(None, Idle(), Ranks(), None, History(Facts("", {})), None, forgotten=union([as_ids(forgotten)]))
    yield from Streaming(run, fitting=True).open(StreamSource.of(loader), "the benchmark's data").epoch(ahead=True)


def speed(data: Path, work: Path) -> None:
    """The loaders take turns batch by batch, so that a change in the machine's speed meets them all."""
    write_files(data, work)
    shards = sorted(map(str, work.glob("shards/train*.tar")))
    keys = [f"{path.parent.name}/{path.stem}" for path in sorted(work.glob("folder/train/*/*"))]
    random.Random(0).shuffle(keys)
    held = FORGOTTEN * len(keys) // IMAGENET
    some = [*keys[:held], *(f"n00/train_{len(keys) + number}" for number in range(FORGOTTEN - held))]

    def pipeline() -> wds.WebDataset:
        return wds.WebDataset(shards, shardshuffle=False).shuffle(1000).decode("torchrgb")

    def streamed(forgotten: list[str]) -> Iterator:
        return as_in_fit(DataLoader(Stream(pipeline(), id="__key__"), 256), forgotten)

    loaders = {
        "bare": iter(DataLoader(pipeline(), 256)),
        f"{held} of the forgotten ids are in the shards": streamed(some),
        "all of them are": streamed(keys[:FORGOTTEN]),
    }
    seconds, samples = dict.fromkeys(loaders, 0.0), dict.fromkeys(loaders, 0)
    while loaders:
        for name in random.sample(list(loaders), len(loaders)):
            started = time.process_time()
            batch = next(loaders[name], None)
            seconds[name] += time.process_time() - started
            if batch is None:
                del loaders[name]
            else:
                samples[name] += len(batch["cls"])
    for name, count in samples.items():
        rate, bare = count / seconds[name], samples["bare"] / seconds["bare"]
        print(f"{name}: {count:,} samples served at {rate:,.0f} a second, {rate / bare:.1%} of the bare pipeline's")


def key(row: int) -> str:
    """As long as ImageNet's, and in no order."""
    return f"n{row % 1000:08d}/n{row * 7_919_993 % 10**8:08d}_{row % 10**5:05d}"


class Keys(IterableDataset):
    """Samples that are nothing but their ids."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[dict[str, str]]:
        return ({"__key__": key(row)} for row in range(self.rows))


class Idle(L.LightningModule):
    """Its step costs next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: int, batch_idx: int) -> torch.Tensor:
        return self.layer.weight.square().sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit_and_forget(rows: int) -> list[tuple[float, float]]:
    """For an epoch and for a request that trains one: the seconds, and the process's peak memory so far in MB."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    request, figures = [key(row) for row in range(0, rows, max(rows // FORGOTTEN, 2))][:FORGOTTEN], []
    with tempfile.TemporaryDirectory() as folder:
        method = Retrain(dirpath=folder)
        trainer = L.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, callbacks=[method], **quiet)
        loader = DataLoader(Stream(Keys(rows), id="__key__"), 4096, collate_fn=len)
        for work in (lambda: trainer.fit(Idle(), loader), lambda: trainer.unlearn(request)):
            started = time.process_time()
            certificate = work()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
            figures.append((time.process_time() - started, peak))
    assert certificate.num_retained == rows - len(request)
    return figures


def beyond_a_small_run(rows: int) -> str:
    """One line of the table. It needs a process of its own."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    _, (_, base) = fit_and_forget(10)
    (fit, first), (request, second) = fit_and_forget(rows)
    return f"{rows:,} ids: fit {fit:.1f} s, {first - base:,.0f} MB; request {request:.1f} s, {second - base:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "scale"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="Fashion-MNIST's idx files")
    parser.add_argument("--work", type=Path, default=WORK, help="folder for the shards")
    parser.add_argument("--rows", type=int, nargs="+", default=[IMAGENET, 10 * IMAGENET])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.part == "speed":
        return speed(arguments.data, arguments.work)
    for rows in arguments.rows:
        with ProcessPoolExecutor(1) as process:
            print(process.submit(beyond_a_small_run, rows).result(), flush=True)


if __name__ == "__main__":
    main()
