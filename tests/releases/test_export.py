"""A release, as its signer writes it and an auditor checks it."""

import shutil
import socket
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ed25519
from safetensors.torch import load_file, save_file

import lightning_unlearn as lu
from lightning_unlearn import Certificate, UnlearningError, export, verify_export
from lightning_unlearn.releases.both_models import promise
from lightning_unlearn.store.state import Digests
from tests.releases.keys import write_keys
from tests.support import ROOT, Net, fitted, flip, python, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:No signature was checked")


@pytest.fixture
def served(monkeypatch):
    """A Trainer, its clean model and that model's certificate, with keys on disk and no network."""
    trainer, model = fitted(lu.Retrain(dirpath="lineage", ids="names"), Net(norm=True), max_epochs=1)
    write_keys()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went online"))
    return trainer, model, trainer.unlearn(["p1"])


def refused(message, folder="release", **options):
    with pytest.raises(UnlearningError, match=message) as caught:
        verify_export(folder, **options)
    assert str(caught.value).isprintable()


def adapter(model, folder):
    (folder / "adapter").mkdir()
    save_file({"other": model.layers[0].bias.detach()}, folder / "model.safetensors")
    (folder / "adapter" / "config.json").write_text("{}")


def test_an_auditor_needs_the_folder_and_a_public_key_alone(served, capsys):
    _, model, certificate = served
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        folder = export(model, certificate, "out/release", private_key="key.pem")
        shutil.rmtree("lineage")
        folder = folder.rename("received")
        assert verify_export(folder, public_key="key.pub") == certificate
    assert "Retrain promises nothing" in capsys.readouterr().out and not any(Path("out").iterdir())
    assert {path.name for path in folder.iterdir()} == {"model.safetensors", "certificate.json", "model.sig"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    deployed = Net(norm=True)
    deployed.load_state_dict(load_file(folder / "model.safetensors"))
    assert same_bits(deployed, model)
    with pytest.warns(match="No signature was checked"):
        verify_export(folder)


def test_the_command_of_model_signing_accepts_it_and_rejects_a_changed_byte(served):
    export(*served[1:], "release", private_key="key.pem")
    shutil.copytree("release", "changed")
    flip("changed/model.safetensors", Path("changed/model.safetensors").stat().st_size - 1, 1)
    script = """
import runpy, socket, sys
socket.socket.connect = None
for name in ("release", "changed"):
    sys.argv = ["model_signing", "verify", "key", name, "--signature", f"{name}/model.sig", "--public_key", "key.pub"]
    try:
        runpy.run_module("model_signing", run_name="__main__")
    except SystemExit as exit:
        print(exit.code)
"""
    assert python("-c", script).split("\n") == ["Verification succeeded", "0", "1", ""]


@pytest.mark.filterwarnings("ignore:The model's files came from")
@pytest.mark.parametrize("save", [None, adapter])
@pytest.mark.parametrize("key", [None, "key.pub"])
def test_a_changed_added_or_missing_file_is_refused(served, save, key):
    trainer, model, certificate = served
    original = export(model, certificate, "original", save=save, private_key=key and "key.pem")
    another = trainer.unlearn(["p2"])
    changes = [
        lambda: Path("release/.gitignore").write_text(""),
        lambda: Path("release/notes\x1b[2J\n").write_text(""),
        lambda: Path("release/buffers.safetensors").write_text(""),
        lambda: Path("release/link").symlink_to("certificate.json"),
        lambda: another.save("release/certificate.json"),
        lambda: replace(certificate, request_id="forged").save("release/certificate.json"),
    ]
    for path in (Path("release", path.relative_to(original)) for path in original.rglob("*.*")):
        changes += [path.unlink, lambda path=path: path.write_bytes(path.read_bytes()[:-3])]
        changes += [lambda path=path: flip(path, path.stat().st_size * (5 if path.suffix == ".sig" else 9) // 10, 1)]
    for change in changes:
        shutil.copytree(original, "release", dirs_exist_ok=True)
        assert verify_export("release", public_key=key) == certificate
        change()
        refused("release|not consistent", public_key=key)
        shutil.rmtree("release")


def test_keys_that_do_not_fit_are_named(served, monkeypatch):
    _, model, certificate = served
    (
        write_keys("other"),
        write_keys("edwards", ed25519.Ed25519PrivateKey.generate()),
        write_keys("locked", password=b"x"),
    )
    for key in ("key.pub", "edwards.pem", "locked.pem", "absent.pem", "lineage", Path("key.pem").read_text()):
        with pytest.raises(UnlearningError, match="key") as caught:
            export(model, certificate, "release", private_key=key)
        assert "BEGIN" not in str(caught.value) and not Path("release").exists()
    export(model, certificate, "release", private_key="key.pem")
    refused("not made with the key other.pub", public_key="other.pub")
    refused("public key", public_key="key.pem")
    refused("public key", public_key="edwards.pub")
    refused("no public key", public_key="absent.pub")
    refused("has no signature", export(model, certificate, "unsigned"), public_key="key.pub")
    refused("not a folder", "key.pem")
    monkeypatch.setitem(sys.modules, "model_signing", None)
    refused(r"lightning-unlearn\[sign\]", public_key="key.pub")


def test_export_refuses_and_leaves_nothing(served):
    _, model, certificate = served
    before = set(Path().iterdir())
    for message, arguments, options in [
        ("another model", (Net(norm=True), certificate, "release"), {}),
        ("a module and a Certificate", (certificate, model, "release"), {}),
        ("exists already", (model, certificate, "lineage"), {}),
        ("Cannot write", (model, certificate, "key.pem/release"), {}),
        ("at least one file", (model, certificate, "release"), {"save": lambda *_: None}),
        ("none called", (model, certificate, "release"), {"save": lambda _, folder: (folder / "model.sig").touch()}),
    ]:
        with pytest.raises(UnlearningError, match=message):
            export(*arguments, **options)
    assert set(Path().iterdir()) == before


def test_files_from_save_are_the_signers_word(served):
    Path("release").mkdir()
    export(*served[1:], "release", save=adapter, private_key="key.pem")
    with pytest.warns(match="the signer's word"):
        assert verify_export("release", public_key="key.pub") == served[2]


def test_what_the_certificate_does_not_cover_is_warned_of(served):
    trainer, model, certificate = served
    old = Net(norm=True)
    old.load_state_dict(model.state_dict())
    with pytest.warns(match="lineage is not at hand"):
        export(old, certificate, "unknown")
    trainer.certify(old)
    trainer.unlearn(["p2"], model=model)
    with pytest.warns(match="A later request has removed more rows"):
        export(old, certificate, "outdated")


class Unusual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = torch.nn.Linear(3, 3).bfloat16(), torch.nn.Linear(3, 3).bfloat16()
        self.tied.weight = self.first.weight
        self.register_buffer("turned", torch.rand(4, 3).T[1:])
        self.register_buffer("unsaved", torch.arange(3), persistent=False)
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("empty", torch.zeros(0))
        self.extra = {"names": ("a", "b"), "scale": torch.ones(2)}

    def get_extra_state(self):
        return self.extra


@pytest.mark.filterwarnings("ignore:This model's lineage")
def test_all_that_the_digest_covers_is_in_the_files(served):
    model = Unusual()
    certificate = replace(served[2], model_digest=Digests.of(model).model)
    assert verify_export(export(model, certificate, "release")) == certificate
    served_weights = load_file("release/model.safetensors")
    save_file(
        load_file("release/buffers.safetensors") | {"turned": served_weights["turned"]}, "release/buffers.safetensors"
    )
    refused("'turned' a second time")
    model.extra = {"function": print}
    with pytest.raises(UnlearningError, match="with `save=`"):
        export(model, replace(certificate, model_digest=Digests.of(model).model), "other")


def test_only_private_training_covers_both_models():
    certificates = list(map(Certificate.load, (ROOT / "tests/fixtures").glob("*/certificates/*.json")))
    assert {c.method for c in certificates if "promises nothing" not in promise(c)} == {"PrivateTraining"}


def test_export_keeps_the_working_directory_and_warns_if_save_changes_the_model(served, monkeypatch):
    _, model, certificate = served
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    for path, save, message in ((".", None, "working directory"), ("release", "onnx", "must be a function")):
        with pytest.raises(UnlearningError, match=message):
            export(model, certificate, path, save=save)
    with pytest.warns(match="`save` has changed the model"):
        export(model, certificate, "half", save=lambda model, folder: adapter(model.half(), folder))
