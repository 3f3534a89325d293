import json
import shutil
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest

from lightning_unlearn import Certificate, NoisyFinetune, UnlearningError
from lightning_unlearn.cli import main
from tests.support import Net, People, fitted, loader, make_portable, trainer_for

STORED = Path(__file__).parents[1] / "fixtures" / "noisy-format-1"


def method_in(folder):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, anchor="initial", ids="names", dirpath=folder)


def store(folder):
    """How the folder was made. A later format gets a folder of its own beside it."""
    trainer, _ = fitted(method_in(folder), Net(width=4, norm=True))
    trainer.unlearn(["p3", "p60"], missing="ignore", request_id="first")
    make_portable(folder)


@pytest.fixture
def certificate():
    return Certificate.load(STORED / "certificates/0001.json")


def test_a_stored_folder_serves_another_request(certificate):
    shutil.copytree(STORED, "lineage")
    certificate.verify("lineage/clean-0001.ckpt")
    model = Net.load_from_checkpoint("lineage/clean-0001.ckpt")
    certificate.verify(model)

    rows = loader(People(range(64), erased={3, 5, 60}))
    second = trainer_for(method_in("lineage")).unlearn(["p5"], model=model, train_dataloaders=rows)
    assert (second.previous, second.num_forgotten, second.num_retained) == (certificate.digest, 2, 46)
    assert main(["history", "lineage"]) == 0


def test_another_model_is_rejected(certificate):
    with pytest.raises(UnlearningError, match="digest differs"):
        certificate.verify(Net(width=4, norm=True))


def test_it_is_frozen_and_round_trips(certificate):
    certificate.save("copy.json")
    assert Certificate.load("copy.json") == certificate
    assert Path("copy.json").read_bytes() == (STORED / "certificates/0001.json").read_bytes()
    with pytest.raises(FrozenInstanceError):
        certificate.epsilon = 0.1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_saved_on_windows_is_the_same(certificate, encoding):
    Path("copy.json").write_text(certificate.to_json(), encoding, newline="\r\n")
    assert Certificate.load("copy.json") == certificate


@pytest.mark.parametrize(
    "change",
    [
        *({"epsilon": value} for value in (0.99, 0.0, None, float("nan"), "1")),
        *({"delta": value} for value in (1e-6, 0.0, None, 1.0)),
        {"kind": "exact"},
        {"kind": "exact", "epsilon": 0.0, "delta": 0.0},
    ],
    ids=str,
)
def test_a_stronger_claim_fails(certificate, change):
    with pytest.raises(UnlearningError):
        replace(certificate, **change).verify()


@pytest.mark.parametrize("name", ["noise_scale", "steps", "model_clip", "grad_clip", "lr", "bound"])
def test_changed_or_missing_parameters_fail(certificate, name):
    others = {key: value for key, value in certificate.parameters.items() if key != name}
    for change in ({}, {name: certificate.parameters[name] * 2}, {name: -1}, {name: "../errors"}):
        with pytest.raises(UnlearningError):
            replace(certificate, parameters=others | change).verify()


def test_what_is_not_a_certificate_is_named(certificate):
    whole = json.loads(certificate.to_json())
    partial = {name: value for name, value in whole.items() if name != "model_digest"}
    for text in ("", "[]", "null", certificate.to_json()[:-20], json.dumps(partial)):
        Path("bad.json").write_text(text)
        with pytest.raises(UnlearningError, match=r"bad\.json.*not a whole certificate"):
            Certificate.load("bad.json")
    with pytest.raises(UnlearningError, match="Upgrade"):
        Certificate.from_json(json.dumps(whole | {"format_version": 2}))
