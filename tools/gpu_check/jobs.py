"""The checks. Each imports what it needs in its own process, and prints what belongs in the report."""

import json
import os
import platform
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from io import StringIO
from pathlib import Path

ROOT = Path(__file__).parents[2]
_QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


@dataclass(frozen=True)
class Size:
    """`images` and `batch` are for one rank. `methods` limits the contract's cases."""

    tests: tuple[str, ...] = ("tests/**/test_*.py",)
    network: str = "resnet50"
    repeats: int = 15
    rows: int = 1_281_167
    images: int = 512
    side: int = 224
    batch: int = 32
    workers: int = 4
    methods: tuple[str, ...] = ()


TINY = Size(
    tests=("tests/mechanisms/test_noise.py", "tests/engine/test_distributed.py"),
    network="shufflenet_v2_x0_5",
    repeats=1,
    rows=256,
    images=4,
    side=32,
    batch=2,
    workers=0,
    methods=("Ridge",),
)


def describe_machine() -> None:
    import torch

    cards = [torch.cuda.get_device_name(card) for card in range(torch.cuda.device_count() * torch.cuda.is_available())]
    releases = {name: version(name) for name in ("lightning-unlearn", "torch", "lightning", "opacus")}
    releases |= {"CUDA": torch.version.cuda, "cuDNN": cards and torch.backends.cudnn.version()}
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(json.dumps({"cards": cards, "releases": releases, "system": system}))


def cuda_tests(size: Size, distributed: bool) -> None:
    """Those with `cuda` in their names. The `distributed` ones start two ranks of their own."""
    import pytest

    files = sorted(path for pattern in size.tests for path in ROOT.glob(pattern))
    files = [str(path) for path in files if "cuda" in path.read_text() and ("distributed" in path.name) == distributed]
    options = ["-k", "cuda", "-q", "--no-header", "-rfEs", "--tb=short", "--disable-warnings", "--show-capture=no"]
    sys.exit(pytest.main([*files, *options, "-p", "no:cacheprovider"]))


def update(size: Size, accelerator: str) -> None:
    from benchmarks import update

    sys.argv[1:] = ["--device", accelerator, "--model", size.network, "--repeats", str(size.repeats)]
    sys.argv += ["--threads", "1"]
    update.main()


def ridge(size: Size, accelerator: str) -> None:
    import lightning as L
    from torch import nn
    from torch.utils.data import DataLoader

    from benchmarks.heads import timed
    from benchmarks.heads_imagenet import CLASSES, FEATURES, Synthetic
    from lightning_unlearn import LinearProbe, Ridge

    model = LinearProbe(nn.Identity(), FEATURES, CLASSES)
    loader = DataLoader(Synthetic(size.rows), 1024, collate_fn=tuple)
    trainer = L.Trainer(accelerator=accelerator, devices=1, callbacks=[method := Ridge()], max_epochs=1, **_QUIET)
    print(f"fit on {size.rows:,} rows of {FEATURES:,} features: {timed(trainer.fit, model, loader):.1f} s")
    certificate = trainer.unlearn(range(100))
    certificate.verify(model)
    print(f"request of 100 rows: {method.cost['seconds']:.2f} s")


def recipe(size: Size, accelerator: str, ranks: int) -> None:
    """One epoch of the ImageNet recipe and a request, on pictures of noise. Each rank writes the same ones."""
    import numpy as np
    from PIL import Image

    from lightning_unlearn import Certificate
    from lightning_unlearn.cli import main

    root, random = Path(f"images-{os.environ.get('LOCAL_RANK', 0)}"), np.random.default_rng(0)
    for split, count in (("train", size.images * ranks + 2), ("val", size.batch)):
        for number in range(count):
            (folder := root / split / f"n{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / f"{number}.JPEG")
    settings = {"model.architecture": size.network, "data.root": root, "data.image_size": size.side}
    settings |= {"data.batch_size": size.batch, "data.num_workers": size.workers, "trainer.max_epochs": 1}
    settings |= {"trainer.accelerator": accelerator, "trainer.devices": ranks, "trainer.enable_progress_bar": False}
    words = [f"--config={ROOT}/recipes/imagenet/noisy_finetune.yaml", *(f"--{k}={v}" for k, v in settings.items())]
    (request := root / "request.txt").write_text("n0/0.JPEG\nn1/1.JPEG\n")
    for command in (["fit"], ["unlearn", f"--forget={request}"]):
        began = time.perf_counter()
        with redirect_stdout(StringIO()):
            if status := main([*command, *words]):
                sys.exit(status)
        print(f"{command[0]}: {time.perf_counter() - began:.1f} s")
    folder = Path("checkpoints/imagenet/noisy_finetune")
    certificate = Certificate.load(folder / "certificates/0001.json")
    certificate.verify(folder / "clean-0001.ckpt")
    print(f"{size.network}, {certificate.num_retained:,} images; noise from {certificate.parameters['generator']}")


def every_method(size: Size, accelerator: str, ranks: int) -> None:
    """A fit and a request of each. The request itself compares the ranks' weights."""
    from torch import distributed

    from tests.contract.cases import CASES
    from tests.support import fitted

    for name in size.methods or CASES:
        case, flags = CASES[name], {"accelerator": accelerator, "devices": ranks, "strategy": "ddp", "max_epochs": 1}
        trainer, model = fitted(case.method(ids="names", dirpath=name), case.model(), **case.flags | flags)
        trainer.unlearn(["p1"]).verify(model)
        print(f"{name}: {ranks} ranks agree, over {distributed.get_backend()}")
