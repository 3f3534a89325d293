"""What an index of ImageNet's size adds to `lightning-unlearn fit` and `unlearn`, in time and memory.

    python -m benchmarks.imagenet_index --data FOLDER

It runs the ImageNet configs for a few steps on a tree of 2,000 paths and on one of 1,281,167, each command in a new
process. The paths are hard links to 1,000 Fashion-MNIST JPEGs, and are kept under --work for the next run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
CLASSES = 1000
FEW_STEPS = [
    *("--trainer.accelerator=cpu", "--trainer.precision=32", "--trainer.max_steps=2", "--trainer.limit_val_batches=0"),
    *("--data.image_size=32", "--data.batch_size=4", "--data.num_workers=0", "--trainer.logger=false"),
]
CONFIGS = {
    "noisy_finetune": ["--trainer.callbacks=null", "--trainer.enable_checkpointing=false"],
    "sisa": ["--model.factory.architecture=shufflenet_v2_x0_5"],  # 32 stages of ResNet-50 would drown the difference
}
SCAN = "import sys, time; from torchvision.datasets import ImageFolder; t = time.time(); ImageFolder(sys.argv[1]); "
SCAN += "print(time.time() - t)"


def row_id(row: int) -> str:
    """A name as long as ImageNet's."""
    return f"n{row % CLASSES:08d}/n{row % CLASSES:08d}_{row // CLASSES:05d}.JPEG"


def build_tree(root: Path, rows: int, data: Path) -> None:
    """Write `train` and `val`, unless an earlier run has."""
    if (root / "complete").exists():
        return
    from recipes.datasets import fashion_mnist

    shutil.rmtree(root, ignore_errors=True)
    images = ((fashion_mnist(data)[1].tensors[0][:CLASSES, 0] + 1) * 127.5).round().byte().numpy()
    for label, image in enumerate(images):
        source = root / "val" / row_id(label)
        for split in ("train", "val"):
            (root / split / source.parent.name).mkdir(parents=True)
        Image.fromarray(image).save(source)
        for row in range(label, rows, CLASSES):
            os.link(source, f"{root}/train/{row_id(row)}")
    (root / "complete").touch()


def measured(*words: object) -> tuple[str, float, float]:
    """What a new Python process prints, its seconds, and its peak resident memory in GB. It needs Linux."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {words}")
    return printed, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def fit_and_forget(name: str, tree: Path, rows: int) -> str:
    """One line of the table."""
    folder, request = tree / name, tree / "request.txt"
    shutil.rmtree(folder, ignore_errors=True)
    request.write_text(row_id(1234))
    options = ["--config", f"recipes/imagenet/{name}.yaml", f"--data.root={tree}", f"--method.dirpath={folder}"]
    options += [*FEW_STEPS, *CONFIGS[name]]
    _, *fit = measured("-m", "lightning_unlearn", "fit", *options)
    printed, *unlearn = measured("-m", "lightning_unlearn", "unlearn", *options, "--forget", request, "--json")
    assert json.loads(printed)["certificate"]["num_retained"] == rows - 1
    ledger = (folder / "ledger.sqlite").stat().st_size / 1e6
    shutil.rmtree(folder)
    return "{:<16}{:>10,}{:>8.1f} s{:>7.2f} GB{:>8.1f} s{:>7.2f} GB{:>8.1f} MB".format(
        name, rows, *fit, *unlearn, ledger
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("data"), help="Fashion-MNIST's idx files")
    parser.add_argument("--work", type=Path, default=Path("checkpoints/imagenet_index"), help="folder for the trees")
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 1_281_167], help="each at least 2,000")
    parser.add_argument("--configs", nargs="*", choices=CONFIGS, default=list(CONFIGS))
    arguments = parser.parse_args()
    trees = {rows: arguments.work.absolute() / str(rows) for rows in arguments.rows}
    with ProcessPoolExecutor(1) as builder:  # a child's peak memory starts from its parent's, which must stay small
        for rows, tree in trees.items():
            builder.submit(build_tree, tree, rows, arguments.data).result()
    lines = [fit_and_forget(name, tree, rows) for name in arguments.configs for rows, tree in trees.items()]
    print(f"\n{'config':<16}{'paths':>10}{'fit':>10}{'memory':>10}{'unlearn':>10}{'memory':>10}{'ledger':>11}")
    print("\n".join(lines))
    rows = max(trees)
    print(f"ImageFolder's own scan of {rows:,} paths: {float(measured('-c', SCAN, trees[rows] / 'train')[0]):.1f} s")


if __name__ == "__main__":
    main()
