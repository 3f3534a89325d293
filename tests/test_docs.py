"""The manual's code runs, and its links lead somewhere."""

import re

import lightning as L
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.support import ROOT, Net

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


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
        "backbone": nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 3, 2, 1), nn.ReLU()) for _ in range(4))),
        "image_loader": DataLoader(TensorDataset(torch.rand(500, 3, 64, 64), labels[:500]), 250),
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose_of(PAGES[0])] == []
