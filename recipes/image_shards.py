"""ImageNet as WebDataset tar shards, whose samples have a `jpg` and a `cls`. A row's id is its key.

    python -m recipes.image_shards data/imagenet data/imagenet-shards

writes such shards from a folder of classes. Their keys are `CLASS/FILE`, without the extension.
"""

import argparse
import io
import random
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from lightning_unlearn import Stream, UnlearningError
from lightning_unlearn.errors import first_few
from recipes.image_folder import ImageNet, read_image


class ImageNetShards(ImageNet):
    """The transforms of `ImageNet`, on the files `*train*.tar` and `*val*.tar`.

    Args:
        root: The folder that holds the shards. Each rank needs at least one for training, and each worker should.
        rows: How many training images they hold, for a model whose schedule needs the length of an epoch.
    """

    def __init__(self, root: str = "data/imagenet-shards", rows: int | None = None, **options: Any) -> None:
        super().__init__(root, **options)
        self.rows = rows

    def setup(self, stage: str) -> None:
        self.shards = {split: sorted(map(str, self.root.glob(f"*{split}*.tar"))) for split in ("train", "val")}
        if not all(self.shards.values()):
            raise UnlearningError(f"Expected the shards *train*.tar and *val*.tar in {self.root}. Check `root`.")

    def train_dataloader(self) -> DataLoader:
        samples = self._samples("train", shardshuffle=len(self.shards["train"]) if self.augment else False)
        pairs = _pairs(samples.shuffle(5000 if self.augment else 0), self.random if self.augment else self.centre)
        if self.rows is not None:
            pairs = pairs.with_length(self.rows // self.trainer.world_size, silent=True)
        return self._loader(pairs, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        few = len(self.shards["val"]) < self.trainer.world_size  # then each rank scores every image
        samples = self._samples("val", shardshuffle=False, **({"nodesplitter": None} if few else {}))
        return self._loader(_pairs(samples, self.centre))

    def _samples(self, split: str, **options: Any) -> wds.WebDataset:
        return wds.WebDataset(self.shards[split], empty_check=False, **{"nodesplitter": wds.split_by_node} | options)


def _pairs(samples: wds.WebDataset, transform: v2.Compose) -> wds.DataPipeline:
    """The Stream comes while a sample still has its key."""
    return wds.DataPipeline(Stream(samples, id="__key__"), wds.map(partial(_decoded, transform)))


def _decoded(transform: v2.Compose, sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    name = f"{sample['__key__']} of {sample['__url__']}"
    if not sample.keys() >= {"jpg", "cls"}:
        raise UnlearningError(f"The sample {name} needs a .jpg and a .cls file.")
    return transform(read_image(name, io.BytesIO(sample["jpg"]))), int(sample["cls"])


def write_shards(folder: Path, out: Path, images_per_shard: int = 1250) -> int:
    """Copy the files in a seeded random order, so that a shard has all classes. Return the training images' number."""
    source = ImageNet(str(folder))
    source.setup("fit")
    out.mkdir(parents=True, exist_ok=True)
    if any(out.glob("*.tar")):
        raise UnlearningError(f"{out} holds shards already, which would be read with the new ones. Give a new folder.")
    for split, images in ("train", source.train_set), ("val", source.val_set):
        files = random.Random(0).sample(images.samples, len(images))
        # WebDataset ends a key at the first dot of a file's name.
        keys = [Path(path).relative_to(images.root).with_suffix("").as_posix().replace(".", "_") for path, _ in files]
        if twice := [key for key, count in Counter(keys).items() if count > 1]:
            raise UnlearningError(f"Several files would have the keys {first_few(twice)}. Rename them.")
        with wds.ShardWriter(str(out / f"{split}-%05d.tar"), images_per_shard, verbose=0) as shards:
            for key, (path, label) in zip(keys, files, strict=True):
                shards.write({"__key__": key, "jpg": Path(path).read_bytes(), "cls": label})
    return len(source.train_set)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds train/CLASS/FILE and val/CLASS/FILE")
    parser.add_argument("out", type=Path)
    parser.add_argument("--images-per-shard", type=int, default=1250)
    print(f"Wrote {write_shards(**vars(parser.parse_args())):,} training images.")
