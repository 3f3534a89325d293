"""Damaged files, failures and real kills cost some stages, and never change the result."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from lightning_unlearn import ShardedModule, UnlearningError
from lightning_unlearn.records.ledger import Ledger
from lightning_unlearn.records.lineage import Lineage
from tests.methods.sharded.common import Member, bits, cost, fit, loader, placed, stage_files, trainer, without
from tests.support import in_child

EARLY, LATE = placed(0, 0)[:1], placed(0, 2)[:1]
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A fitted folder, and the bits of fresh fits by the ids that they lack."""
    folders = {tuple(gone): tmp_path_factory.mktemp("fresh") for gone in ([], EARLY, LATE)}
    return folders[()], {gone: bits(fit(folder, loader(without(gone)))[0]) for gone, folder in folders.items()}


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean[0], tmp_path / "copy")


def unlearn(folder, gone):
    model, fitted = ShardedModule(Member, 2), trainer(folder)
    fitted.unlearn(gone, model=model, train_dataloaders=loader()).verify(model)
    return bits(model), cost(fitted)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    header = content.index(b"/data/1")
    content[(header // 64 + 1) * 64 + (64 if header % 64 > 53 else 0)] ^= 1  # torch aligns each tensor to 64 bytes
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": flip_a_weight,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-200]),
    "another stage": lambda path: shutil.copy(min(path.parent.iterdir()), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stage_is_replayed_from_the_one_before(clean, folder, damage):
    DAMAGE[damage](stage_files(folder)[0, 1])
    with pytest.warns(UserWarning, match="stage-01.* is damaged"):
        weights, spent = unlearn(folder, LATE)
    assert (weights, spent["stages"]) == (clean[1][tuple(LATE)], 2)


def test_missing_stages_are_made_again_in_any_shard(clean, folder):
    for stage in ((0, 0), (0, 1), (1, 2)):
        stage_files(folder)[stage].unlink()
    weights, spent = unlearn(folder, LATE)
    assert (weights, spent["stages"], len(stage_files(folder))) == (clean[1][tuple(LATE)], 4, 6)


def test_old_stages_back_from_a_backup_are_never_used(clean, folder):
    unlearn(folder, EARLY)
    shutil.rmtree(folder / "lineage/state")
    shutil.copytree(clean[0] / "lineage/state", folder / "lineage/state")
    weights, _ = unlearn(folder, LATE)
    assert weights == bits(fit(folder / "fresh", loader(without(EARLY + LATE)))[0])
    assert len(stage_files(folder)) == 6


def test_a_full_disk_leaves_the_model_and_keeps_the_finished_stages(clean, folder, monkeypatch):
    model, writes = ShardedModule(Member, 2), iter([os.fsync] * 2)  # one stage: its file and its folder
    before = bits(model)

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises((OSError, UnlearningError), match="No space"):
        patch.setattr(os, "fsync", fsync)
        trainer(folder).unlearn(EARLY, model=model, train_dataloaders=loader())
    assert bits(model) == before
    weights, spent = unlearn(folder, [])
    assert (weights, spent["stages"]) == (clean[1][tuple(EARLY)], 2)


def killed(work, owner, name, call):
    """Run `work` in a child process, which gets SIGKILL just before that call of `owner.name` on a stage."""

    def child():
        original, calls = getattr(owner, name), iter(range(call - 1))

        def watched(subject, *args, **kwargs):
            other_file = owner is Path and not (subject.name.startswith("stage-") and subject.exists())
            if not other_file and next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(subject, *args, **kwargs)

        setattr(owner, name, watched)
        work()

    assert in_child(child) == -signal.SIGKILL


@forks
@pytest.mark.parametrize(
    ("point", "finished"),
    [((Member, "training_step", 1), 0), ((Path, "replace", 3), 2), ((Member, "on_train_end", 5), 4)],
)
def test_a_killed_fit_goes_on_from_its_last_stage(clean, tmp_path, point, finished, monkeypatch):
    killed(lambda: fit(tmp_path), *point)
    stages = []
    monkeypatch.setattr(Member, "on_train_start", lambda self: stages.append(1))
    assert bits(fit(tmp_path)[0]) == clean[1][()]
    assert (len(stages), len(stage_files(tmp_path))) == (6 - finished, 6)


@forks
def test_a_request_after_a_killed_fit_finishes_the_training(clean, tmp_path):
    killed(lambda: fit(tmp_path), Path, "replace", 3)
    assert unlearn(tmp_path, EARLY)[0] == clean[1][tuple(EARLY)]
    assert len(stage_files(tmp_path)) == 6


@forks
@pytest.mark.parametrize(
    ("point", "left"),
    [
        ((Member, "training_step", 2), 3),
        ((Path, "replace", 2), 2),
        ((Member, "on_train_end", 3), 1),
        ((Ledger, "commit", 1), 0),
        ((Path, "unlink", 2), None),
    ],
)
def test_a_killed_replay_is_finished_by_the_next_call(clean, folder, point, left):
    tainted = [stage_files(folder)[0, number] for number in range(3)]
    killed(lambda: unlearn(folder, EARLY), *point)
    assert Lineage(folder / "lineage").read().requests == (left is None)

    weights, spent = unlearn(folder, EARLY)
    assert (weights, spent.get("stages")) == (clean[1][tuple(EARLY)], left)
    assert len(stage_files(folder)) == 6
    assert not any(path.exists() for path in tainted)


@forks
def test_stages_of_a_killed_replay_go_when_a_second_request_touches_them(folder):
    second = placed(0, 1)[:1]
    killed(lambda: unlearn(folder, EARLY), Path, "replace", 3)
    weights, spent = unlearn(folder, second)
    assert (weights, spent["stages"]) == (bits(fit(folder / "fresh", loader(without(EARLY + second)))[0]), 2)
    assert len(stage_files(folder)) == 6
