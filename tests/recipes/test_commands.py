"""`fit` and `unlearn` on a user's own module and DataModule."""

import json
import pickle
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import OptimizerCallable

import lightning_unlearn as lu
from lightning_unlearn.cli.configured import Configured, latest_checkpoint
from tests.recipes.commands import QUIET, run, unlearn
from tests.support import CLASSES, FEATURES, ROOT, Net, People, files_in, loader, same_bits, trainer_for

pytestmark = pytest.mark.slow

BUDGET = {"epsilon": 1.0, "delta": 1e-5}
NET = {"class_path": "tests.support.Net"}
PROBE = {
    "class_path": "lightning_unlearn.LinearProbe",
    "init_args": {"backbone": {"class_path": "torch.nn.Identity"}, "num_features": FEATURES, "num_classes": CLASSES},
}
LINEAR = {"class_path": "torch.nn.Linear", "init_args": {"in_features": FEATURES, "out_features": CLASSES}}
WRAPPED = {"class_path": "lightning_unlearn.UnlearnableModule", "init_args": {"model": LINEAR}}


class Data(L.LightningDataModule):
    def __init__(self, rows: int = 48, erased: tuple[int, ...] = (), prefix: str = "p"):
        super().__init__()
        self.people = People(range(rows), erased)
        self.people.names = [f"{prefix}{number}" for number in range(rows)]

    def train_dataloader(self):
        return loader(self.people)


class Injected(Net):
    """In the style that LightningCLI's manual recommends."""

    def __init__(self, layers: torch.nn.Module, optimizer: OptimizerCallable = torch.optim.Adam):
        super().__init__()
        self.hparams.clear()
        self.save_hyperparameters()
        self.layers, self.optimizer = layers, optimizer

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Tuned(Net):
    def __init__(self, lr: float):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def sharded(member):
    return {"class_path": "lightning_unlearn.ShardedModule", "init_args": {"shards": 2, "factory": member}}


def config(name="Retrain", model=NET, arguments=None, **blocks):
    """Write a config, and return the options that name it."""
    method = {"class_path": name, "init_args": {"ids": "names", "dirpath": "lineage"} | (arguments or {})}
    trainer = {"max_epochs": 2, "logger": False, "enable_checkpointing": False}
    content = {"method": method, "model": model, "data": {"class_path": f"{__name__}.Data"}, "trainer": trainer}
    content = {"seed_everything": 0} | {key: value for key, value in (content | blocks).items() if value}
    Path("config.yaml").write_text(yaml.safe_dump(content))
    return ["--config", "config.yaml", *QUIET]


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize(
    ("name", "model", "arguments"),
    [
        ("NoisyFinetune", NET, BUDGET),
        ("Retrain", WRAPPED, {"anchor": "initial", "public": []}),
        ("Langevin", NET, BUDGET | {"snapshots": 3}),
        ("PrivateTraining", NET, BUDGET | {"max_forget": 2}),
        ("SISA", sharded(WRAPPED), {"slices": 2}),
        *((name, PROBE, {}) for name in ("Ridge", "NearestCentroid", "NaiveBayes")),
        *((name, PROBE, BUDGET | {"weight_decay": 0.01}) for name in ("Newton", "DescentToDelete", "CertifiedRemoval")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_method_is_a_block_of_the_config(name, model, arguments):
    options = config(name, model, arguments)
    run("fit", *options)
    Path("request.csv").write_text("name,patient_id\nx,p3\ny,p17\n")
    certificate, _ = unlearn("--config=lineage/fit-config.yaml", "--forget=request.csv", "--data.erased=[3,17]")
    assert (certificate.method, certificate.num_forgotten, certificate.num_retained) == (name, 2, 46)
    assert "trained-0000.ckpt" in certificate.leftovers


def test_requests_and_fits_go_on_from_the_latest_model():
    options = config("Ridge", PROBE, {"purge_checkpoints": True})
    run("fit", *options)
    first, _ = unlearn(*options, "--id=p1")
    assert not first.leftovers and not Path("lineage/trained-0000.ckpt").exists()
    assert "not a new one" in run("unlearn", *options, "--id=p1")
    run("fit", *options, "--ckpt-path=latest", "--data.rows=60")
    assert latest_checkpoint(Path("lineage")).name == "trained-0001.ckpt"
    second, clean = unlearn("--config=lineage/fit-config.yaml", "--id=p2", "--id=p55")
    assert (second.previous, second.num_forgotten, second.num_retained) == (first.digest, 3, 57)
    assert latest_checkpoint(Path("lineage").absolute()) == Path(clean)


def test_the_saved_config_finds_a_numbered_folder_that_has_moved():
    printed = run("fit", *config(arguments={"dirpath": None}))
    assert "checkpoints/unlearning/0/fit-config.yaml --forget FILE" in printed
    assert "no `dirpath`" in run("unlearn", "--config=config.yaml", "--id=p1", status=1)
    shutil.move("checkpoints/unlearning/0", "archive")
    printed = run("unlearn", "--config=archive/fit-config.yaml", "--id=p1")
    assert "Retrain certificate: exact" in printed and str(Path("archive/clean-0001.ckpt").absolute()) in printed


def test_ids_and_references_stay_text():
    options = config("Ridge", PROBE)
    run("fit", *options, "--data.prefix=00")
    assert "never trained" in run("unlearn", *options, "--id=7", status=1)
    Path("1e3").write_text("mrn,other_id\n007,008\n")
    certificate, _ = unlearn(*options, "--forget=1e3", "--column=mrn", "--request-id=null")
    assert (certificate.num_forgotten, certificate.request_id) == (1, "null")
    assert json.loads(run("history", "lineage", "--id=007", "--json"))["receipt"]["status"] == "forgotten"
    certificate, _ = unlearn(*options, "--id=009", "--id=nobody", "--missing=ignore", "--request-id=010")
    assert (certificate.num_forgotten, certificate.request_id) == (2, "010")


def test_the_flags_and_the_saved_config_of_the_first_release():
    shutil.copy(ROOT / "tests/fixtures/fit-config-format-1.yaml", "saved.yaml")
    run("fit", "--config=saved.yaml", "--weights_only", "true")
    old = ["--ckpt_path", "lineage/trained-0000.ckpt", "--weights_o=true", "--request_id=a_b--ckpt_path"]
    Path("manifest.txt").write_text("p1\n")
    certificate, _ = unlearn("--config=saved.yaml", "--id=p1", "--trained_ids=manifest.txt", *old)
    assert (certificate.method, certificate.request_id) == ("Ridge", "a_b--ckpt_path")
    assert "ckpt_path: null" in run("fit", "--print_config")


def test_a_failed_request_is_finished_later_by_another_method():
    options = config("NoisyFinetune", NET, BUDGET)
    run("fit", *options)
    assert "row 9 was read" in run("unlearn", *options, "--id=p1", "--data.erased=[9]", status=1)
    certificate, _ = unlearn(*options, "--finish", "--method:keep=Retrain")
    assert (certificate.method, certificate.num_forgotten) == ("Retrain", 1)


def test_an_interrupted_fit_goes_on_from_its_last_checkpoint():
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "epochs", "save_last": "link"}}
    options = config(trainer={"max_epochs": 2, "logger": False, "callbacks": [saver]})
    run("fit", *options, "--trainer.max_epochs=1")
    Path("lineage/trained-0000.ckpt").unlink()  # as a kill would have left the folder
    assert "holds no checkpoint of a finished" in run("unlearn", *options, "--id=p1", status=1)
    run("fit", *options, "--ckpt-path=last")
    assert torch.load("lineage/trained-0000.ckpt")["global_step"] == 12
    assert "../epochs/epoch=1-step=12.ckpt" in unlearn(*options, "--id=p1")[0].leftovers


def test_a_model_from_elsewhere_is_adopted():
    trainer = trainer_for()
    trainer.fit(Net(), loader())
    trainer.save_checkpoint("old.ckpt")
    Path("manifest.txt").write_text("\n".join(People().names))
    options = [*config("NoisyFinetune", NET, BUDGET), "--id=p47", "--data.rows=47"]
    assert "holds no checkpoint" in run("unlearn", *options, status=1)
    certificate, _ = unlearn(*options, "--ckpt-path=old.ckpt", "--trained-ids=manifest.txt")
    assert (certificate.num_forgotten, certificate.num_retained) == (1, 47)


def test_a_config_in_the_style_of_lightning_cli():
    """The method among the callbacks, an injected layer, and the optimizer as a block of its own."""
    method = {"class_path": "lightning_unlearn.NoisyFinetune", "init_args": BUDGET | {"ids": "names", "dirpath": "d"}}
    options = config(
        model={"class_path": f"{__name__}.Injected", "init_args": {"layers": LINEAR}},
        method=None,
        trainer={"max_epochs": 3, "callbacks": [method]},
        optimizer={"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "momentum": 0.5}},
    )
    with pytest.warns(UserWarning, match="will be overridden"):
        run("fit", *options)
        certificate, clean = unlearn(*options, "--id=p1")
    model = Injected.load_from_checkpoint(clean)
    certificate.verify(model)
    inputs, labels = next(iter(loader(batch_size=48)))
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.9


def test_members_get_their_own_arguments_and_match_python():
    run("fit", *config("SISA", sharded({"class_path": f"{__name__}.Tuned", "init_args": {"lr": 0.25}})))
    model = lu.ShardedModule(lambda: Tuned(0.25), 2)
    trainer_for(lu.SISA(ids="names")).fit(model, loader())
    assert same_bits(model.state_dict(), weights("lineage/trained-0000.ckpt"))


def test_forked_ranks_leave_the_model_and_the_config():
    options = config("SISA", sharded(WRAPPED), {"dirpath": None})
    run("fit", *options, "--trainer.strategy=ddp_fork", "--trainer.devices=2")
    assert unlearn("--config=checkpoints/unlearning/0/fit-config.yaml", "--id=p1")[0].num_forgotten == 1


def test_the_factory_of_a_config_can_be_sent_to_a_spawned_rank():
    model = Configured("fit", None, config("SISA", sharded(WRAPPED)), lambda parser: None).model
    assert isinstance(pickle.loads(pickle.dumps(model)).new_member(), lu.UnlearnableModule)


def test_a_mistaken_command_changes_nothing():
    options = config()
    run("fit", *options)
    before = files_in("lineage")
    for words in ([], ["--ckpt-path=last"]):
        assert "holds a trained model already" in run("fit", *options, *words, status=1)
    assert "no checkpoint absent.ckpt" in run("fit", *options, "--ckpt-path=absent.ckpt", status=1)
    for words in ([], ["--id=p1", "--forget=x"], ["--id=p1", "--finish"]):
        assert "exactly one of" in run("unlearn", *options, *words, status=1)
    assert "`--column`" in run("unlearn", *options, "--id=p1", "--column=id", status=1)
    assert "absent.txt" in run("unlearn", *options, "--forget=absent.txt", status=1)
    assert files_in("lineage") == before


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"method": None}, 1, "exactly one unlearning method"),
        ({"name": "NoisyFinetune", "arguments": {"epsilon": -1.0, "delta": 0.1}}, 1, "fit: `epsilon` must be"),
        ({"arguments": {"epsilon": 1.0}}, 2, "epsilon"),
        ({"name": "SISA", "model": sharded(NET), "optimizer": {"class_path": "SGD"}}, 1, "would not reach"),
        ({"name": "Ridge"}, 1, "LinearProbe"),
    ],
)
def test_a_bad_config_is_refused_in_a_line(changes, status, message):
    assert message in run("fit", *config(**changes), status=status)
    assert not Path("lineage/ledger.sqlite").exists()


@pytest.mark.parametrize(
    ("words", "shown"),
    [("unlearn --help", "--forget FILE"), ("fit --method.help SISA", "slices"), ("fit --print-config", "max_epochs")],
)
def test_help(words, shown):
    assert shown in run(*words.split())
