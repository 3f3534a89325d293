"""The manual's code runs, and it leaves nothing out. `make docs` checks its links."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_unlearn
from lightning_unlearn import cli, verify_export
from tests.support import ROOT, Net, flip, in_child, python

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


class Digits(Net):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def what_a_reader_has():
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    train_set = TensorDataset(pixels[:1200], labels[:1200])
    return {
        **{"L": L, "torch": torch, "model": Digits(), "make_model": Digits, "train_set": train_set},
        "train_loader": DataLoader(train_set, 64, shuffle=True),
        "val_loader": DataLoader(TensorDataset(pixels[1200:], labels[1200:]), 200),
        "forget_loader": DataLoader(Subset(train_set, range(10))),
    }


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_in_order(page):
    names = what_a_reader_has() | {"__name__": __name__}
    for block in code_of(page):
        exec(compile(block, page.name, "exec"), names)
    if "certificate" in names:
        names["certificate"].verify()


def test_the_readme_runs_as_pasted():
    assert "Ridge certificate: exact" in python("-c", "\n".join(code_of(README)))


def exit_status(command):
    """Our own commands run in a fork, which saves importing torch for each."""
    program, *words = shlex.split(command)
    if program == "lightning-unlearn":
        return in_child(lambda: sys.exit(cli.main(words)))
    return subprocess.run([program, *words]).returncode


def test_the_tutorial_ends_in_a_verified_release():
    text = TUTORIAL.read_text("utf-8")
    for name, content in re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', text, re.MULTILINE | re.DOTALL):
        Path(name).write_text(content, "utf-8")
    commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
    for command in commands:
        assert exit_status(command) == 0, command

    certificate = verify_export("release", public_key="key.pub")
    assert (certificate.kind, certificate.request_id, certificate.num_forgotten) == ("exact", "T-12", 10)
    assert not certificate.leftovers
    flip("release/model.safetensors", 1000, 1)
    assert exit_status(commands[-1]) == 1


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text("utf-8")] == []


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: lightning_unlearn\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(lightning_unlearn.__all__) <= set(listed)
