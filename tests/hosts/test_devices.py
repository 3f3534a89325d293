"""Every method with its tensors on a second device: a simulated one, and a CUDA card where there is one."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import lightning_unlearn as lu
from lightning_unlearn.engine.ranks import Ranks
from lightning_unlearn.methods.heads import encoder
from tests.contract.cases import BUDGET, CASES, every_method
from tests.hosts.simulated import simulated
from tests.support import CLASSES, FEATURES, Net, People, fitted, loader, same_bits
from tools.gpu_check import jobs
from tools.gpu_check.running import run

needs_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ONE_CARD = {"accelerator": "cuda", "devices": 1}


def serve(case, **flags):
    """A fit and a request."""
    method = case.method(ids="names")
    trainer, model = fitted(method, case.model(), loader(batch_size=16), max_epochs=1, **case.flags | flags)
    certificate = trainer.unlearn(["p1"], train_dataloaders=loader(People(erased={1}), batch_size=16))
    certificate.verify(model)
    certificate.verify(method.checkpoint_path)
    return trainer, model, certificate


@every_method
def test_every_method_on_a_simulated_card_in_bfloat16(case):
    with simulated() as machine:
        trainer, model, certificate = serve(case, **ONE_CARD, precision="bf16-mixed")
        trainer.test(model, loader(People(range(8))), verbose=False)
    assert machine.kernels > 100
    assert "ChaCha20" in certificate.parameters.get("generator", "ChaCha20")


@needs_a_card
@every_method
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_every_method_on_cuda(case, precision):
    trainer, model, _ = serve(case, **ONE_CARD, precision=precision)
    trainer.test(model, loader(), verbose=False)


def on_two_cards(*methods):
    """As `make gpu-check` does on real ones."""

    def job():
        with simulated():
            jobs.every_method(jobs.Size(methods=methods), "cuda", 2)

    return run(job, 300, ranks=2)


def test_each_family_on_two_simulated_cards_whose_collectives_refuse_host_tensors():
    result = on_two_cards("NoisyFinetune", "Langevin", "SISA", "Ridge")
    assert not result.failed and result.output.count("over nccl") == 4, result.output


@pytest.mark.parametrize("name", ["NoisyFinetune", "PrivateTraining", "NaiveBayes", "Newton"])
def test_a_mac_which_has_no_float64(name):
    with simulated("mps") as machine:
        trainer, model, _ = serve(CASES[name], accelerator="auto")
        trainer.test(model, loader(People(range(8))), verbose=False)
    assert machine.kernels


@pytest.mark.parametrize(
    ("method", "options", "real"),
    [
        (partial(lu.Ridge, weight_decay="auto", class_weight="balanced"), {"expansion": 4}, False),
        (partial(lu.Ridge, standardize=True), {}, True),
        (lu.Ridge, {}, True),
    ],
)
def test_a_head_has_the_hosts_bits_and_outputs(method, options, real):
    inputs, ends = torch.randn(24, FEATURES), []
    rows = TensorDataset(inputs, torch.randn(24, CLASSES) if real else torch.arange(24) % CLASSES)
    for device in ("cpu", "mps", "cuda"):
        with nullcontext() if device == "cpu" else simulated(device):
            model = lu.LinearProbe(nn.Identity(), FEATURES, CLASSES, **options)
            trainer, _ = fitted(method(dirpath=device), model, loader(rows), accelerator=device, devices=1)
            trainer.unlearn([3])
            outputs = (model.forward if real else model.predict_proba)(inputs.to(model.to(device).device))
            assert outputs.device.type == device
            ends.append({"outputs": outputs.detach().cpu(), **model.cpu().state_dict()})
    assert same_bits(*ends[:2]) and same_bits(*ends[1:])


def test_ferrari_on_a_simulated_card_in_bfloat16():
    with simulated():
        method = lu.Ferrari(mask=[0, 0, 0, 0, 0, 1], max_steps=12, target=0.9)
        trainer, model = fitted(method, **ONE_CARD, precision="bf16-mixed")
        trainer.unlearn(loader()).verify(model)


def waits_in_a_step(method):
    """The library's own, in the median step of the request or, if that takes none, of the fit."""
    marks = []

    class Marking(Net):
        def on_train_batch_start(self, batch, batch_idx):
            marks.append(len(machine.waits))

    with simulated() as machine:
        trainer, _ = fitted(method, Marking(), loader(batch_size=4), max_epochs=1, **ONE_CARD)
        in_fit = len(marks)
        trainer.unlearn([1])
    steps = [machine.waits[start:end] for start, end in pairwise(marks[in_fit:] or marks)]
    assert len(steps) > 4
    ours = sorted(([wait for wait in step if wait.startswith("lightning_unlearn")] for step in steps), key=len)
    return ours[len(ours) // 2]


noisy_steps = partial(lu.NoisyFinetune, **BUDGET, steps=8, recovery_epochs=0)


@pytest.mark.parametrize(
    ("method", "waits"),
    [
        (noisy_steps, 0),
        (lu.Retrain, 0),
        (partial(lu.MergedShards, shards=2, slices=1), 0),
        (partial(lu.PrivateTraining, **BUDGET), 1),  # to refuse a loss that weighs its rows unevenly, before it is used
    ],
)
def test_how_often_a_step_waits_for_the_device(method, waits):
    found = waits_in_a_step(method())
    assert len(found) == waits, found


def test_a_planted_wait_is_counted(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.mechanisms.noise.working_device", lambda device: torch.device("cpu"))
    assert any("mechanisms.noise" in wait for wait in waits_in_a_step(noisy_steps()))


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("as_records", lambda features, targets: features.numpy(), "to numpy"),
        ("_checked", lambda targets, *_: targets[:, 0] + torch.zeros(len(targets)), "same device"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, name, fault, message):
    monkeypatch.setattr(encoder, name, fault)
    with simulated(), pytest.raises(Exception, match=message):
        serve(CASES["Ridge"], **ONE_CARD)


def test_a_planted_collective_of_a_host_tensor_is_caught(monkeypatch):
    monkeypatch.setattr(Ranks, "broadcast_", lambda *_: dist.broadcast(torch.ones(1), 0))
    result = on_two_cards("Ridge")
    assert result.failed and "NCCL needs CUDA" in result.output


def test_the_simulations_rules():
    with simulated() as machine:
        weight = torch.ones(3, requires_grad=True)
        there = weight.to("cuda:1", non_blocking=True) * torch.tensor(2.0)
        there[0].backward()
        assert (str(there.device), str(weight.grad.device), machine.waits) == ("cuda:1", "cpu", [])
        assert there[there > 0].sum().item() == 6 and len(machine.waits) == 2
        for other in (weight, torch.ones(3, device="cuda:0")):
            with pytest.raises(RuntimeError, match="same device"):
                there + other
        torch.save(there, "saved.pt")
        assert torch.load("saved.pt").is_cuda and torch.load("saved.pt", map_location="cpu").is_cpu
    with simulated("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(1, device="mps").double()
