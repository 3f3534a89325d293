"""Every folder that the first release wrote opens whole, and goes on."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_unlearn import Certificate
from lightning_unlearn.accounting import bounds
from lightning_unlearn.cli import main
from lightning_unlearn.records.ledger import Ledger
from tests.fixtures.released import FOLDERS, stored
from tests.support import People, files_in, loader, trainer_for


def history(capsys):
    capsys.readouterr()
    main(["history", "lineage", "--json"])
    return json.loads(capsys.readouterr().out)


def test_every_folder_is_listed_and_every_bound_has_one():
    assert {path.parent for path in stored("ridge").parent.glob("*-format-1/ledger.sqlite")} == set(
        map(stored, FOLDERS)
    )
    used = {entry.certificate.parameters["bound"] for name in FOLDERS for entry in Ledger(stored(name)).issued()}
    assert used <= {path.stem for path in Path(bounds.__file__).parent.iterdir()} and len(used) == 10


@pytest.mark.parametrize("name", FOLDERS)
def test_a_released_folder_opens_whole_and_serves_another_request(name, capsys):
    folder = shutil.copytree(stored(name), Path("lineage"))
    ledger, untouched = Ledger(folder), files_in(folder)
    before, issued, facts = history(capsys), ledger.issued(), ledger.facts()
    assert len(before["problems"]) == (name == "unswept") and files_in(folder) == untouched
    copies = {path: text for path, text in untouched.items() if path.suffix == ".json"}
    assert [Certificate.load(path) for path in sorted(copies)] == [e.certificate for e in issued[: len(copies)]]
    latest = issued[-1].certificate
    latest.verify(folder / facts.checkpoint)

    method, model = FOLDERS[name][0](ids="names", dirpath=folder), FOLDERS[name][1]()
    certificate = trainer_for(method).unlearn(
        ["p5"], model=model, ckpt_path=folder / facts.checkpoint, train_dataloaders=loader(People(erased={3, 5}))
    )
    certificate.verify(model)
    certificate.verify(method.checkpoint_path)
    assert certificate.previous == latest.digest
    assert certificate.num_forgotten == latest.num_forgotten + 1 + (name == "pending")

    after = history(capsys)
    assert after["chain_intact"] and after["certificates"][:-1] == before["certificates"]
    assert [entry["received"] for entry in after["requests"][:-1]] == [e["received"] for e in before["requests"]]
    assert all(path.read_bytes() == text for path, text in copies.items())
    assert ledger.facts().secret == facts.secret
