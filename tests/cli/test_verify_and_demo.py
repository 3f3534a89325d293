import json
import re
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import Certificate, NoisyFinetune, __version__
from lightning_unlearn.cli import COMMANDS, demo, main
from tests.support import fitted

CERTIFICATE = "lineage/certificates/0001.json"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    printed = capsys.readouterr().out
    assert stop.value.code == 0 and command in printed
    assert set(re.findall(r"--\w+_\w+", printed)) <= {"--seed_everything", "--lr_scheduler"}  # LightningCLI's keys


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"lightning-unlearn {__version__}\n")


def test_verify_takes_the_clean_checkpoint_and_no_other(capsys):
    method = NoisyFinetune(epsilon=1.0, delta=1e-5, dirpath="lineage")
    fitted(method, None, None, ModelCheckpoint("mine", "old"))[0].unlearn([1])
    assert main(["verify", CERTIFICATE, str(method.checkpoint_path)]) == 0
    assert "the checkpoint is its model" in capsys.readouterr().out
    assert main(["verify", CERTIFICATE]) == 0
    assert "no model was given" in capsys.readouterr().out

    assert main(["verify", CERTIFICATE, "mine/old.ckpt", "--json"]) == 1
    verdict = json.loads(capsys.readouterr().out)
    assert not verdict["valid"] and "digest differs" in verdict["problem"]
    for words in ([CERTIFICATE, "absent.ckpt"], [CERTIFICATE, CERTIFICATE], ["mine/old.ckpt"], ["absent.json"]):
        assert main(["verify", *words]) == 1
        assert words[-1] in capsys.readouterr().err


def test_the_demo_unlearns_as_well_as_it_retrains(capsys, monkeypatch):
    monkeypatch.setattr(demo, "EPOCHS", 8)
    assert main(["demo", "--json", "--output", "kept"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert Certificate.load("kept/noisy/certificates/0001.json").model_digest == printed["certificate"]["model_digest"]
    assert printed["certificate"]["epsilon"] == 1.0
    assert all(row["test_accuracy"] > 0.88 for row in printed["table"])


def test_the_demo_refuses_a_used_folder_and_a_bad_epsilon(capsys):
    Path("mine.txt").write_text("mine")
    assert main(["demo", "--output", "."]) == main(["demo", "--epsilon", "nan"]) == 1
    errors = capsys.readouterr().err
    assert "not empty" in errors and "`epsilon`" in errors
