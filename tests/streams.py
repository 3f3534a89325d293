"""The rows of `People` as tar shards and as other streams."""

import io
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_unlearn import Stream
from tests.support import Net, People


def write_shards(sizes=(20, 12, 9, 7), without=(), folder="shards", suffix=".tar"):
    """Shards of these sizes, less the rows `without`. Row n has the key pn, and belongs to the user n // 4."""
    Path(folder).mkdir(exist_ok=True)
    people, start, paths = People(range(sum(sizes))), 0, []
    for number, size in enumerate(sizes):
        paths.append(f"{folder}/{number}{suffix}")
        with wds.TarWriter(paths[-1]) as shard:
            for row in sorted({*range(start, start + size)} - {*without}):
                values, label = people[row]
                shard.write({"__key__": f"p{row}", "npy": values.numpy(), "cls": label, "user": f"u{row // 4}"})
        start += size
    return paths


def decoded(sample):
    row = {"x": torch.from_numpy(np.load(io.BytesIO(sample["npy"]))), "y": int(sample["cls"])}
    return row | {"n": int(sample["__key__"][1:]), "user": sample["user"].decode(), "__url__": sample["__url__"]}


def samples(paths, **options):
    options = {"shardshuffle": False, "nodesplitter": wds.split_by_node, "empty_check": False} | options
    return wds.WebDataset(paths, **options).map(decoded)


def triples(rows):
    """A collation to inputs, labels and the rows' numbers."""
    return default_collate([(row["x"], row["y"], row["n"]) for row in rows])


def streamed(dataset, id="__key__", **options):
    return DataLoader(Stream(dataset, id), **{"batch_size": 8, "collate_fn": triples} | options)


class Rows(IterableDataset):
    """A user's own stream, which does not share itself out."""

    def __init__(self, numbers=range(48)):
        self.numbers = numbers

    def __iter__(self):
        for n in self.numbers:
            yield dict(zip("xy", People([n])[0], strict=True), n=n, name=f"p{n}", user=f"u{n // 4}")


class SizedRows(Rows):
    def __len__(self):
        return len(self.numbers)


class Noting(Net):
    """Writes down the rows of each step in a file, which any process can."""

    def training_step(self, batch, batch_idx):
        with Path(f"steps-{self.global_rank}").open("a") as file:
            print(*batch[2].tolist(), file=file)
        return super().training_step(batch, batch_idx)


def steps(rank=0):
    """The rows of each step since the last call."""
    lines = (path := Path(f"steps-{rank}")).read_text().splitlines()
    path.unlink()
    return [list(map(int, line.split())) for line in lines]


def rows_seen(ranks=1):
    return {row for rank in range(ranks) for step in steps(rank) for row in step}
