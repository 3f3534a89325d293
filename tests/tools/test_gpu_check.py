import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tools.gpu_check import __main__ as check
from tools.gpu_check import jobs
from tools.gpu_check.running import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.mark.slow
def test_the_rehearsal_runs_every_check(capsys):
    assert check.main(["--rehearse"]) == 0, capsys.readouterr().out
    report = capsys.readouterr().out
    for text in ("says nothing of any GPU", "Opacus + SGD", "request of 100 rows", "8 images", "2 ranks agree"):
        assert text in report
    assert report.endswith("6 passed, 0 failed and 0 not run.\n")


def test_without_a_card_it_says_so_and_fails(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert check.main([]) == 2
    assert capsys.readouterr().out.startswith("NO CUDA CARD, so nothing was checked")


def test_one_card_and_a_failure_are_reported(capsys, monkeypatch):
    machine = '{"cards": ["A Card"], "releases": {"torch": "2"}, "system": "Linux"}'
    monkeypatch.setattr(jobs, "describe_machine", lambda: print(machine))
    for name in ("cuda_tests", "update", "recipe"):
        monkeypatch.setattr(jobs, name, lambda *args, **options: None)
    monkeypatch.setattr(jobs, "ridge", lambda size, accelerator: (Path.home() / f"no-{accelerator}").read_text())
    assert check.main([]) == 1
    report = capsys.readouterr().out
    assert "Cards: A Card" in report and "shape: FAILED" in report and "'~/no-cuda'" in report
    assert report.endswith("3 passed, 1 failed and 2 not run.\n")


def test_a_job_that_hangs_is_ended_and_a_failed_rank_ends_the_others():
    assert run(signal.pause, 0.2).verdict == "FAILED: over 0.2 s"
    result = run(lambda: signal.pause() if os.environ["LOCAL_RANK"] == "0" else 1 / 0, 300, ranks=2)
    assert result.verdict == "FAILED" and "ZeroDivisionError" in result.output


def test_the_limits_add_up_to_less_than_ten_minutes():
    assert check.LOOKING + sum(seconds for _, _, seconds, _ in check.checks(jobs.Size(), "cuda", 8)) < 600
