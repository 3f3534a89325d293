"""Every config in recipes/, cut down, on real files. Fashion-MNIST stands in for the images."""

import hashlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from PIL import Image
from torchvision import datasets, models

from lightning_unlearn import UnlearningError
from recipes.datasets import fashion_mnist
from recipes.image_folder import ImageNet
from recipes.image_shards import write_shards
from recipes.participants import held_out, write_study
from recipes.resnet import Backbone, Classifier
from tests.recipes.commands import QUIET, checked, run, unlearn
from tests.support import ROOT, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Training leaves noise")]  # as on so few rows
RECIPES = ROOT / "recipes"
SMALL = "shufflenet_v2_x0_5"  # 0.35M parameters, 1,024 features
TRAIN, VAL = 32, 8
DATA = ["--data.image_size=32", "--data.batch_size=8", "--data.num_workers=0"]
PROBE = [f"--model.backbone.architecture={SMALL}", "--model.num_features=1024", "--model.num_classes=10"]
CUTS = {
    "noisy_finetune": [f"--model.architecture={SMALL}", "--model.num_classes=10", "--trainer.max_epochs=1"],
    "sisa": [
        f"--model.factory.architecture={SMALL}",
        "--model.shards=2",
        "--method.slices=2",
        "--trainer.max_epochs=1",
    ],
    "langevin": [*PROBE, "--trainer.max_steps=20", "--method.weight_decay=0.01", "--method.expected_forget=1"],
    "ridge": ["--model.num_classes=10"],  # with the real ResNet-50
    "ridge_layers": ["--model.architecture=resnet18", "--model.num_classes=10", "--model.max_features=256"],
}
SHARDS = ["--data.root=data/imagenet-shards"]


@pytest.fixture(scope="module")
def pictures(fashion_folder):
    """Grey images and their labels, for training and for validation."""
    splits = zip(fashion_mnist(fashion_folder), (TRAIN, VAL), strict=True)
    return [(((data.tensors[0][:size, 0] + 1) * 127.5).round().byte(), data.tensors[1][:size]) for data, size in splits]


@pytest.fixture
def tree(pictures):
    """Write data/imagenet, and return the ids of its training rows."""
    for split, (images, labels) in zip(("train", "val"), pictures, strict=True):
        for label in range(10):
            Path(f"data/imagenet/{split}/n{label:02d}").mkdir(parents=True)
        for number, (image, label) in enumerate(zip(images.numpy(), labels.tolist(), strict=True)):
            Image.fromarray(image).save(f"data/imagenet/{split}/n{label:02d}/{split}_{number}.JPEG")
    return [f"n{label:02d}/train_{number}.JPEG" for number, label in enumerate(pictures[0][1].tolist())]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Undo what `deterministic` and `benchmark` in a config set for the whole process."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    mode = torch.get_deterministic_debug_mode()
    yield
    torch.set_deterministic_debug_mode(mode)


def cut(name):
    if backbone := {"langevin": SMALL, "ridge": "resnet50", "ridge_layers": "resnet18"}.get(name):
        torch.save(models.get_model(backbone).state_dict(), "data/public-resnet50.pt")
    return ["--config", RECIPES / f"imagenet/{name}.yaml", *DATA, *QUIET, *CUTS[name]]


def withdraw(ids):
    """Erase these images, and name them in request.txt."""
    for name in ids:
        Path("data/imagenet/train", name).unlink()
    Path("request.txt").write_text("\n".join(ids))


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def test_no_config_is_left_out():
    assert {path.stem for path in RECIPES.rglob("*.yaml")} == {*CUTS, "cifar10", "participants"}


@pytest.mark.parametrize(("name", "kind"), [("ridge", "exact"), ("langevin", "certified")])
def test_an_imagenet_head_forgets_without_the_images(tree, name, kind):
    options = cut(name)
    run("fit", *options)
    withdraw(tree[:3])
    shutil.rmtree("data/imagenet")
    certificate, clean = unlearn(*options, "--forget=request.txt")
    assert (certificate.kind, certificate.num_forgotten, certificate.num_retained) == (kind, 3, TRAIN - 3)
    before = weights(f"checkpoints/imagenet/{name}/trained-0000.ckpt")
    assert not torch.equal(weights(clean)["head.weight"], before["head.weight"])


def test_the_recommended_head_is_the_same_from_shards_as_from_a_folder_without_the_images(tree):
    options = [*cut("ridge_layers"), "--trainer.precision=32"]
    assert write_shards(Path("data/imagenet"), Path("data/imagenet-shards"), 13) == TRAIN
    run("fit", *options, *SHARDS)
    Path("keys.txt").write_text("\n".join(name.removesuffix(".JPEG") for name in tree[:8]))
    certificate, clean = unlearn(*options, *SHARDS, "--forget=keys.txt")
    assert (certificate.kind, certificate.num_forgotten, certificate.num_retained) == ("exact", 8, TRAIN - 8)
    withdraw(tree[:8])
    run("fit", *options, "--method.dirpath=fresh")
    assert torch.equal(weights(clean)["head.weight"], weights("fresh/trained-0000.ckpt")["head.weight"])


def test_imagenet_trains_from_shards(tree):
    write_shards(Path("data/imagenet"), Path("data/imagenet-shards"), 13)
    options = [*cut("noisy_finetune"), *SHARDS, "--method.steps=2", "--trainer.limit_val_batches=0"]
    assert "needs its length" in run("fit", *options, status=1)
    options.append(f"--data.rows={TRAIN}")
    run("fit", *options)
    certificate, _ = unlearn(*options, "--id", tree[0].removesuffix(".JPEG"))
    assert (certificate.kind, certificate.num_retained) == ("certified", TRAIN - 1)


def test_imagenet_sisa_matches_a_fit_that_never_had_a_whole_class(tree):
    options = cut("sisa")
    run("fit", *options)
    withdraw(gone := [name for name in tree if name.startswith("n01/")])
    certificate, clean = unlearn(*options, "--forget=request.txt")
    assert certificate.num_forgotten == len(gone) > 0 and certificate.parameters["bit_identical"]
    run("fit", *options, "--method.dirpath=fresh")
    assert same_bits(weights(clean), weights("fresh/trained-0000.ckpt"))


SRUN = """#!/usr/bin/env bash
# Stands in for SLURM: one task on each of two nodes, which are both this machine.
shift
SLURM_NODEID=1 "$@" & other=$!
SLURM_NODEID=0 "$@" || { kill $other; exit 1; }
wait $other
"""


def sbatch(*words):
    """Run the SLURM script, which starts torchrun on two nodes that meet over loopback."""
    Path("bin").mkdir(exist_ok=True)
    Path("bin/srun").write_text(SRUN)
    Path("bin/srun").chmod(0o755)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path("bin").absolute()), str(Path(sys.executable).parent), os.environ["PATH"]]),
        **{"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        **{"SLURMD_NODENAME": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())},
        **{"SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_GPUS_ON_NODE": "1"},
    }
    command = [RECIPES / "imagenet/slurm.sh", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Starting with 2 processes" in done.stderr, done.stderr[-6000:]
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_imagenet_on_two_nodes_trains_today_and_forgets_in_another_job(tree):
    options = cut("noisy_finetune")
    sbatch("fit", *options)
    withdraw(tree[:3])
    certificate, clean = checked(sbatch("unlearn", *options, "--forget=request.txt", "--json"))
    assert (certificate.method, certificate.epsilon) == ("NoisyFinetune", 1.0)
    assert (certificate.num_forgotten, certificate.num_retained) == (3, TRAIN - 3)
    assert {"trained-0000.ckpt", "epochs/epoch=0-step=2.ckpt"} <= set(certificate.leftovers)  # 32 rows, 2 × 8 a step
    certificate.verify(Classifier.load_from_checkpoint(clean))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_named(tree, workers):
    image = Path("data/imagenet/train", tree[5])
    whole = image.read_bytes()
    image.write_bytes(whole[:-40] if workers else b"<html>Not found</html>")
    options = [*cut("langevin"), f"--data.num_workers={workers}"]
    assert f"Cannot read the image {image}" in run("fit", *options, status=1)
    if not workers:
        image.write_bytes(whole)
        assert "The model is" in run("fit", *options)


def test_a_tree_that_would_mislabel_is_refused(tree):
    with pytest.raises(UnlearningError, match="one folder of images for each class in data/train"):
        ImageNet("data").setup("fit")
    shutil.rmtree("data/imagenet/val/n03")
    with pytest.raises(UnlearningError, match="'n03'"):
        ImageNet().setup("fit")


def test_imagenet_weights_are_never_taken_silently(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "cache")  # torchvision finds this file, and downloads nothing
    cached = Path("cache/hub/checkpoints", Path(models.get_model_weights(SMALL).DEFAULT.url).name)
    cached.parent.mkdir(parents=True)
    torch.save(state := models.get_model(SMALL).state_dict(), cached)
    with pytest.warns(UserWarning, match="not public with respect to ImageNet's own rows"):
        named = Backbone("IMAGENET1K_V1", SMALL)
    assert same_bits(named, Backbone(str(cached), SMALL))
    assert torch.equal(named.network.conv1[0].weight, state["conv1.0.weight"])
    assert "no file data/public-resnet50.pt" in run("fit", "--config", RECIPES / "imagenet/ridge.yaml", status=1)


def test_cifar10(pictures, monkeypatch):
    folder = Path("data", datasets.CIFAR10.base_folder)
    folder.mkdir(parents=True)

    def write(name, content):
        (folder / name).write_bytes(data := pickle.dumps(content))
        return [name, hashlib.md5(data).hexdigest()]

    for name, (images, labels) in zip(("train_list", "test_list"), pictures, strict=True):
        pixels = torch.nn.functional.pad(images, [2] * 4).flatten(1).repeat(1, 3).numpy()
        monkeypatch.setattr(datasets.CIFAR10, name, [write(name, {"data": pixels, "labels": labels.tolist()})])
    meta = write("batches.meta", {"label_names": list("abcdefghij")})
    monkeypatch.setitem(datasets.CIFAR10.meta, "md5", meta[1])

    options = ["--config", RECIPES / "cifar10.yaml", *QUIET, "--data.batch_size=2", "--data.num_workers=0"]
    options += ["--trainer.max_steps=2"]
    run("fit", *options)
    Path("request.txt").write_text("0\n17\n")
    certificate, _ = unlearn(*options, "--forget=request.txt")
    assert (certificate.kind, certificate.num_forgotten, certificate.num_retained) == ("certified", 2, TRAIN - 2)


def test_a_participant_leaves_with_all_their_rows():
    write_study(Path("data/study"))
    options = ["--config", RECIPES / "participants.yaml", *QUIET, "--trainer.max_epochs=2"]
    run("fit", *options)
    leavers = [Path(f"data/study/{name}.csv") for name in ("P007", "P042")]
    rows = sum(len(file.read_text().splitlines()) for file in leavers)
    assert rows > 10 and not any(held_out(file.stem) for file in leavers)
    for file in leavers:
        file.unlink()
    Path("withdrawals.csv").write_text("participant_id,date\nP007,2026-03-02\nP042,2026-03-09\n")
    certificate, clean = unlearn(*options, "--forget=withdrawals.csv", "--request_id=W-12")
    assert (certificate.num_forgotten, certificate.request_id, certificate.leftovers) == (rows, "W-12", ())
    assert "forgotten on" in run("history", "checkpoints/participants", "--id=P007")
    run("fit", *options, "--method.dirpath=fresh")
    assert same_bits(weights(clean), weights("fresh/trained-0000.ckpt"))
