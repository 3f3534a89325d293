"""The recommended ImageNet recipe from end to end, on Fashion-MNIST written as JPEG files in both layouts.

    python -m benchmarks.imagenet_recipe --data FOLDER

For each layout it runs `fit` and a request for 100 images under torchrun, with two ranks on the CPU. The backbone is
timm's resnet18.a1_in1k at 64 pixels. The files are kept under --work, where `benchmarks.stream` finds the shards.
"""

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import timm
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from PIL import Image

from recipes.datasets import fashion_mnist
from recipes.image_shards import write_shards

ROOT = Path(__file__).parents[1]
WORK = Path("checkpoints/imagenet_recipe")
SMALL = [
    *("--model.architecture=resnet18", "--model.num_classes=10", "--model.image_size=64"),
    *("--data.image_size=64", "--data.crop=1", "--data.num_workers=1"),
    *("--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.logger=false"),
]


def write_files(data: Path, work: Path) -> None:
    """Write `folder` and `shards`, unless an earlier run has. The 47 training shards are uneven between two ranks."""
    if (work / "complete").exists():
        return
    shutil.rmtree(work, ignore_errors=True)
    for split, rows in zip(("train", "val"), fashion_mnist(data), strict=True):
        images = ((rows.tensors[0][:, 0] + 1) * 127.5).round().byte().numpy()
        for number, (image, label) in enumerate(zip(images, rows.tensors[1].tolist(), strict=True)):
            (folder := work / f"folder/{split}/n{label:02d}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{split}_{number}.JPEG", quality=95)
    write_shards(work / "folder", work / "shards", 1300)
    (work / "complete").touch()


def torchrun(*words: object) -> tuple[str, float]:
    """What a command prints on two ranks, and the CPU seconds of all its processes."""
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--module", "--", "lightning_unlearn", *words]
    before, one_thread = resource.getrusage(resource.RUSAGE_CHILDREN), os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(list(map(str, command)), cwd=ROOT, env=one_thread, text=True)
    return printed, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def fit_and_forget(layout: str, work: Path, request: list[str]) -> torch.Tensor:
    """Print one line of the table, and return the clean head."""
    lineage = work / f"lineage-{layout}"
    shutil.rmtree(lineage, ignore_errors=True)
    options = ["--config=recipes/imagenet/ridge_layers.yaml", *SMALL]
    options += [f"--model.weights={work}/resnet18.pt", f"--data.root={work / layout}"]
    options += [f"--method.dirpath={lineage}", f"--trainer.default_root_dir={lineage}"]
    (work / "request.txt").write_text("\n".join(request))
    _, fit = torchrun("fit", *options, "--trainer.limit_val_batches=0")
    printed, whole = torchrun("unlearn", *options, "--forget", work / "request.txt", "--json")
    report = json.loads(printed)
    certificate, (before, after) = report["certificate"], (report["metrics"][side] for side in ("before", "after"))
    assert (certificate["kind"], certificate["num_retained"]) == ("exact", 60_000 - len(request))
    accuracies = f"test accuracy {before['val_acc']:.2%} before and {after['val_acc']:.2%} after"
    print(f"{layout}: {accuracies}; CPU seconds {fit:.0f} for fit and {whole:.0f} for unlearn", flush=True)
    return torch.load(report["checkpoint_path"], weights_only=True)["state_dict"]["head.weight"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="Fashion-MNIST's idx files")
    parser.add_argument("--work", type=Path, default=WORK, help="folder for the files")
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    write_files(arguments.data, work)
    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), work / "resnet18.pt")
    files = sorted(f"{path.parent.name}/{path.name}" for path in work.glob("folder/train/*/*"))
    request = random.Random(0).sample(files, 100)
    from_shards = fit_and_forget("shards", work, [name.removesuffix(".JPEG") for name in request])
    from_folder = fit_and_forget("folder", work, request)
    print(f"The two clean heads have the same bits: {torch.equal(from_folder, from_shards)}")


if __name__ == "__main__":
    main()
