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
from torchvision.transforms import v2

from lightning_unlearn import Stream, UnlearningError
from lightning_unlearn.errors import first_few
from recipes.image_folder import ImageNet, read_image


def image_stream(shards: list[str], transform: v2.Compose, *, shuffle: bool, ranks: int) -> wds.DataPipeline:
    """This rank's images and labels. With fewer shards than `ranks`, every rank reads them all."""
    sharing = wds.split_by_node if len(shards) >= ranks else None
    samples = wds.WebDataset(shards, shardshuffle=shuffle * len(shards), nodesplitter=sharing, empty_check=False)
    stream = Stream(samples.shuffle(5000) if shuffle else samples, id="__key__")  # while a sample still has its key
    return wds.DataPipeline(stream, wds.map(partial(_decoded, transform)))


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
