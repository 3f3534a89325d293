"""The two tasks on which a head is compared with a fine-tuned network: their backbones, splits and batches."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from benchmarks import heads_features
from recipes.datasets import fashion_mnist, wordnet_glosses

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Images:
    """Fashion-MNIST for ResNet-18 at 64 pixels. Settings are chosen by fitting on `pilot`, scored on `validation`."""

    num_classes, width, batch_size, pilot_rows, rates = 10, 512, 128, 3_840, (1e-3, 3e-3, 1e-2)

    def __init__(self, arguments: argparse.Namespace) -> None:
        train, test = fashion_mnist(arguments.data)
        self.images, self.labels = map(torch.cat, zip(train.tensors, test.tensors, strict=True))
        rows = torch.arange(70_000)
        self.splits = {"pilot": rows[:50_000], "validation": rows[50_000:60_000]}
        self.splits |= {"train": rows[:60_000], "test": rows[60_000:]}

    def backbone(self) -> nn.Module:
        return heads_features.ResNetFeatures()

    def embed(self, backbone: nn.Module, inputs: Tensor) -> Tensor:
        if backbone.training:
            inputs = torch.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs.flip(-1), inputs)
        return backbone(inputs)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.images[rows]

    def batches(self, rows: Tensor, shuffle: bool = False) -> Iterator[Tensor]:
        yield from (rows[torch.randperm(len(rows))] if shuffle else rows).split(self.batch_size)


class Glosses:
    """The lexicographer class of WordNet's noun glosses for MiniLM, in a seeded split."""

    num_classes, width, batch_size, pilot_rows, rates = 26, 384, 64, 3_200, (1e-4, 3e-4, 1e-3)

    def __init__(self, arguments: argparse.Namespace) -> None:
        glosses, self.labels = wordnet_glosses(arguments.wordnet)
        order = torch.randperm(len(glosses), generator=torch.Generator().manual_seed(0))[:26_000]
        self.labels = self.labels[order]
        tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self.tokens = tokenizer([glosses[row] for row in order.tolist()], padding=True, return_tensors="pt")
        self.lengths = self.tokens["attention_mask"].sum(dim=1)
        test, validation, train = torch.arange(len(order)).split([10_000, 4_000, 12_000])
        self.splits = {"pilot": train, "validation": validation, "train": train, "test": test}

    def backbone(self) -> nn.Module:
        return AutoModel.from_pretrained(ENCODER, add_pooling_layer=False)

    def embed(self, backbone: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        mask = inputs["attention_mask"].unsqueeze(-1)
        return (backbone(**inputs).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)

    def inputs(self, rows: Tensor) -> dict[str, Tensor]:
        longest = int(self.lengths[rows].max())
        return {name: self.tokens[name][rows, :longest] for name in ("input_ids", "attention_mask")}

    def batches(self, rows: Tensor, shuffle: bool = False) -> Iterator[Tensor]:
        """Rows of about one length go together, so that little work is spent on padding."""
        jitter = 3 * torch.rand(len(rows)) if shuffle else 0
        batches = rows[(self.lengths[rows] + jitter).argsort(stable=True)].split(self.batch_size)
        yield from (batches[index] for index in (torch.randperm if shuffle else torch.arange)(len(batches)))


TASKS: dict[str, Any] = {"images": Images, "glosses": Glosses}


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that the benchmarks on these tasks share."""
    result = heads_features.parser(description)
    result.add_argument("task", choices=TASKS)
    result.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"), help="folder of data.noun")
    result.add_argument("--float32", action="store_true", help="for a CPU that has no bfloat16 instructions")
    return result
