"""Finding, adopting and guarding a lineage's folder."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import NoisyFinetune, Retrain, UnlearningError
from lightning_unlearn.records import lineage
from tests.support import Net, People, fitted, in_child, loader, python, same_bits, trainer_for


def noisy(**options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, **options)


def unlearn(method, forget, model, data=None, **arguments):
    return trainer_for(method).unlearn(forget, model=model, train_dataloaders=loader(data), **arguments)


def trained_without_the_library():
    plain = trainer_for(ModelCheckpoint("mine", save_top_k=-1))
    plain.fit(Net(), loader())
    return plain.checkpoint_callback.best_model_path


def test_adoption_needs_a_folder_and_lists_what_it_takes_on_trust():
    path = trained_without_the_library()
    with pytest.raises(UnlearningError, match="give a new folder as `dirpath`"):
        unlearn(noisy(), [1], Net.load_from_checkpoint(path))
    with pytest.raises(UnlearningError, match="never trained on"):
        unlearn(noisy(dirpath="lineage"), [99], Net(), ckpt_path=path)
    assert not Path("lineage").exists()

    model = Net()
    certificate = unlearn(noisy(dirpath="lineage", purge_checkpoints=True), [1], model, ckpt_path=path)
    certificate.verify(model)
    assert any("given at adoption" in sentence for sentence in certificate.assumptions)
    assert certificate.leftovers == ("../mine/epoch=0-step=6.ckpt", "../mine/epoch=1-step=12.ckpt")
    assert Path(path).exists()  # it bears no stamp, so it is not the library's to delete


def test_a_manifest_checks_a_request_whose_rows_are_erased():
    model, rebuilt = Net.load_from_checkpoint(trained_without_the_library()), People(range(2, 48))
    with pytest.raises(UnlearningError, match="pass the old manifest"):
        unlearn(noisy(dirpath="lineage", ids="names"), ["p0", "p1"], model, rebuilt)
    Path("manifest.txt").write_text("\n".join(People().names))
    certificate = unlearn(
        noisy(dirpath="lineage", ids="names"), ["p0", "p1"], model, rebuilt, trained_ids="manifest.txt"
    )
    assert (certificate.num_forgotten, certificate.num_retained) == (2, 46)


def test_a_model_without_a_stamp_is_known_by_its_weights():
    fitted(noisy())
    method = noisy()
    trainer, _ = fitted(method)
    first = trainer.unlearn([1])
    second = unlearn(noisy(), [2], Net.load_from_checkpoint(method.checkpoint_path))
    assert method.dirpath == Path("checkpoints/unlearning/1").absolute() and second.previous == first.digest


def test_equal_runs_are_told_apart_or_refused():
    for _ in range(2):
        torch.manual_seed(0)
        trainer, _ = fitted(noisy())
        trainer.save_checkpoint("model.ckpt", weights_only=True)
    with pytest.raises(UnlearningError, match="Several runs"):
        unlearn(noisy(), [1], Net.load_from_checkpoint("model.ckpt"))
    method = noisy()
    unlearn(method, [1], Net(), ckpt_path="model.ckpt")
    assert method.dirpath.name == "1"


def test_a_missing_older_or_foreign_ledger_is_refused():
    fitted(noisy(dirpath="other"))
    trainer, model = fitted(noisy(dirpath="lineage"))
    shutil.copytree("lineage", "backup")
    trainer.unlearn([1])
    shutil.move("lineage", "moved")
    for dirpath, message in [(None, "missing"), ("new", "missing"), ("backup", "older"), ("other", "another model's")]:
        with pytest.raises(UnlearningError, match=message):
            unlearn(noisy(dirpath=dirpath), [2], model)
        with pytest.raises(UnlearningError, match=message):
            fitted(noisy(dirpath=dirpath), model)
    with pytest.raises(UnlearningError, match="does not know this model's weights"):
        unlearn(noisy(dirpath="moved"), [2], Net())
    assert unlearn(noisy(dirpath="moved"), [2], model).num_forgotten == 2

    shutil.copy("backup/ledger.sqlite", "moved")
    with pytest.raises(UnlearningError, match="older than the certificates"):
        unlearn(Retrain(dirpath="moved"), [3], Net())


def test_a_damaged_ledger_is_named():
    trainer, _ = fitted(noisy(dirpath="lineage"))
    Path("lineage/ledger.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(UnlearningError, match=r"ledger\.sqlite.*backup"):
        trainer.unlearn([1])


def test_purging_deletes_this_lineages_checkpoints_and_no_others():
    fitted(noisy(), None, None, ModelCheckpoint("mine", "another"))
    Path("mine/notes.ckpt").write_text("not a checkpoint")
    saver = ModelCheckpoint("mine", save_top_k=-1, save_last="link", save_weights_only=True)
    with pytest.warns(UserWarning, match="not empty"):
        trainer, _ = fitted(noisy(purge_checkpoints=True), None, None, saver)
    trainer.save_checkpoint("elsewhere.ckpt")
    assert trainer.unlearn([1]).leftovers == ()
    assert sorted(path.name for path in Path("mine").iterdir()) == ["another.ckpt", "notes.ckpt"]
    assert not Path("elsewhere.ckpt").exists()


def test_training_resumes_from_the_clean_checkpoint():
    method = noisy()
    trainer, model = fitted(method)
    trainer.unlearn([1])
    resumed, later = Net(), trainer_for(noisy())
    later.fit(resumed, loader(People(erased={1})), ckpt_path=method.checkpoint_path)
    assert later.global_step == 12 and not same_bits(resumed, model)


def test_a_second_process_is_refused_while_the_first_works(monkeypatch):
    monkeypatch.setattr(lineage, "LOCK_SECONDS", 0.05)

    def intrude():
        with pytest.raises(UnlearningError, match="Another process"):
            unlearn(Retrain(dirpath="lineage"), [2], Net())

    class Interrupted(Net):
        def on_train_start(self):
            codes.append(in_child(intrude))

    codes = []
    trainer, _ = fitted(Retrain(dirpath="lineage"), Interrupted())
    assert trainer.unlearn([1]).num_forgotten == 1 and codes == [0, 0]


def test_a_folder_with_the_users_own_state_is_not_taken():
    Path("lineage/state").mkdir(parents=True)
    with pytest.raises(UnlearningError, match="a name that this library uses"):
        fitted(noisy(dirpath="lineage"))


LATER = """
import sys, lightning_unlearn
from lightning_unlearn.cli import main
assert main(["plan"]) == main(["history", "moved"]) == main(["verify", "moved/certificates/0001.json"]) == 0
assert "torch" not in sys.modules

import lightning as L
from lightning_unlearn import NoisyFinetune
from tests.support import Net, People, fitted, loader
assert not hasattr(L.Trainer, "unlearn")
method = NoisyFinetune(epsilon=1.0, delta=1e-5, ids="names", dirpath="moved")
people = People(range(60), erased={1})
trainer, model = fitted(method, Net.load_from_checkpoint("moved/clean-0001.ckpt"), loader(people))
people.erased.add(55)
trainer.unlearn(["p55"]).verify(model)
"""


def test_fit_unlearn_fit_and_unlearn_across_processes():
    """The new process also shows that the light commands need no torch, and that an import patches nothing."""
    trainer, _ = fitted(noisy(ids="names", dirpath="lineage"))
    trainer.unlearn(["p1"])
    shutil.move("lineage", "moved")
    python("-c", LATER)
    certificate = unlearn(
        noisy(ids="names"), ["p2"], Net(), People(range(60), {1, 2, 55}), ckpt_path="moved/clean-0002.ckpt"
    )
    assert (certificate.num_forgotten, certificate.num_retained) == (3, 57)
