import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_unlearn import MergedShards, NoisyFinetune, PrivateTraining, Retrain, UnlearningError
from lightning_unlearn.cli import main
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.frozen import frozen_digests, prune, stow
from lightning_unlearn.store.state import digest_each
from tests.support import CLASSES, FEATURES, Net, files_in, fitted, flip, loader, same_bits, trainer_for

BASE = 400 * 400 * 4


class Tuned(Net):
    """Each new one has another base, so whatever loads rightly came from the folder."""

    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(nn.Linear(FEATURES, 400), nn.Linear(400, 400)).requires_grad_(False)
        self.base.register_buffer("shift", torch.full((400,), 0.5), persistent=False)
        self.layers = nn.Linear(400, CLASSES)

    def forward(self, inputs):
        return self.layers(self.base(inputs) + self.base.shift)


def retrain(dirpath="lineage"):
    return Retrain(dirpath=dirpath, public=["base"])


@pytest.fixture
def served():
    trainer, model = fitted(method := retrain(), Tuned(), max_epochs=1)
    return method, trainer, model, trainer.unlearn([3])


def pack():
    (path,) = Path("lineage").glob("frozen-*.pt")
    return path


@pytest.mark.parametrize(
    "make",
    [
        retrain,
        lambda: MergedShards(shards=1, slices=1, dirpath="lineage"),
        lambda: NoisyFinetune(epsilon=1.0, delta=1e-5, public=["base"], recovery_epochs=0, dirpath="lineage"),
        lambda: PrivateTraining(epsilon=4.0, delta=1e-5, max_forget=2, dirpath="lineage"),
    ],
)
def test_the_base_is_stored_once_and_no_request_writes_it(make):
    trainer, model = fitted(method := make(), Tuned(), max_epochs=1)
    written = pack().stat().st_mtime_ns
    for row in (3, 4):
        certificate = trainer.unlearn([row])
        assert method.checkpoint_path.stat().st_size < BASE / 20
        assert sum(map(len, files_in("lineage").values())) < BASE * 1.5
    assert pack().stat().st_mtime_ns == written
    certificate.verify(Tuned.load_from_checkpoint(method.checkpoint_path))
    assert same_bits(torch.load(method.checkpoint_path, weights_only=True)["state_dict"], model.state_dict())


def test_the_checkpoint_loads_wherever_it_or_its_folder_is(served):
    method, _, model, certificate = served
    shutil.copy(method.checkpoint_path, "copy.ckpt")
    certificate.verify(Tuned.load_from_checkpoint("copy.ckpt"))
    certificate.verify(Tuned.load_from_checkpoint(io.BytesIO(Path("copy.ckpt").read_bytes())))
    assert all(tensor.is_meta for tensor in torch.load("copy.ckpt", map_location="meta")["state_dict"].values())

    path = Path("lineage").rename("moved") / method.checkpoint_path.name
    Path("link.ckpt").symlink_to(path)
    certificate.verify(Tuned.load_from_checkpoint("link.ckpt"))
    assert checkpoints.left_out(path) == []
    torch.save(torch.load(path), "whole.ckpt")
    later = trainer_for(retrain("moved"), max_epochs=1)
    later.unlearn([4], model=(new := Tuned()), ckpt_path=path, train_dataloaders=loader()).verify(new)
    assert same_bits(new.base, model.base)

    shutil.rmtree("moved")
    certificate.verify("whole.ckpt")
    certificate.verify(Tuned.load_from_checkpoint("whole.ckpt"))


def test_a_checkpoint_without_its_base_verifies_but_does_not_load(served, capsys):
    method, _, _, certificate = served
    certificate.save("certificate.json")
    pack().unlink()
    with pytest.raises(UnlearningError, match=r"needs the frozen weights 'base\.0\.weight'.*frozen-\*\.pt"):
        Tuned.load_from_checkpoint(method.checkpoint_path)
    assert not main(["verify", "certificate.json", str(method.checkpoint_path), "--json"])
    assert "base.1.weight" in json.loads(capsys.readouterr().out)["left_out"]


def test_trained_weights_cannot_pass_for_frozen_ones(served):
    method, _, model, certificate = served
    content = torch.load(method.checkpoint_path)
    content["state_dict"] = stow(Lineage(Path("other")), content["state_dict"], digest_each(model.state_dict()))
    torch.save(content, "hollow.ckpt")
    shutil.rmtree("other")
    with pytest.raises(UnlearningError, match="does not hold the trained weights"):
        certificate.verify("hollow.ckpt")


def test_a_damaged_base_is_named_and_the_next_request_mends_it(served):
    method, trainer, _, certificate = served
    flip(pack(), BASE // 2, 1)
    for read in (Tuned.load_from_checkpoint, certificate.verify):
        with pytest.raises(UnlearningError, match=f"{pack().name}: it is missing or damaged"):
            read(method.checkpoint_path)
    trainer.unlearn([4]).verify(Tuned.load_from_checkpoint(method.checkpoint_path))


def test_a_base_that_a_later_request_resets_is_erased():
    _, model = fitted(Retrain(dirpath="elsewhere", public=["base"]), Tuned(), max_epochs=1)
    (adopted := Tuned()).load_state_dict(model.state_dict())
    del adopted.base.shift
    adopted.base.shift = 0.5
    trainer_for(retrain(), max_epochs=1).unlearn([3], model=adopted, train_dataloaders=loader())
    old = adopted.base[1].weight.numpy().tobytes()
    assert old in pack().read_bytes()
    later = trainer_for(Retrain(dirpath="lineage", anchor="fresh"), max_epochs=1)
    later.unlearn([4], model=adopted.requires_grad_(True), train_dataloaders=loader())
    assert not any(old in content for content in files_in("lineage").values())


def test_ties_and_views_survive_and_only_what_a_file_refers_to_is_kept():
    lineage, flat = Lineage(Path("lineage")), torch.randn(3, 50)
    state = {"a": flat[0], "tied": flat[0], "equal": flat[0].clone(), "b": flat[1], "own": torch.ones(2)}
    frozen = digest_each({name: tensor for name, tensor in state.items() if name != "own"})
    checkpoints.save(kept := lineage.state / "deep" / "start.pt", {"state": stow(lineage, state, frozen)})
    checkpoints.save(lineage.checkpoint(1), {"state": stow(lineage, {"a": state["a"]}, frozen)})
    assert flat[2].numpy().tobytes() not in pack().read_bytes()

    prune(lineage, lineage.checkpoint(1))
    loaded = checkpoints.load(kept)["state"]
    assert list(loaded) == list(state)
    assert same_bits(loaded, state)
    assert loaded["a"].data_ptr() == loaded["tied"].data_ptr() != loaded["equal"].data_ptr()
    kept.unlink()
    prune(lineage, lineage.checkpoint(1))
    assert flat[1].numpy().tobytes() not in pack().read_bytes()
    assert torch.equal(checkpoints.load(lineage.checkpoint(1))["state"]["a"], flat[0])


def test_only_a_large_base_that_is_as_it_started_counts_as_frozen():
    model = Tuned()
    start = digest_each(model.state_dict())
    assert set(frozen_digests(model, start, start)) == {name for name in start if name.startswith("base.")}
    assert not frozen_digests(model, start | {"base.1.weight": "trained, and frozen since"}, start)
    model.large = nn.Linear(1300, 1300)
    assert not frozen_digests(model, start, start)
