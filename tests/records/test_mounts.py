"""File systems unlike a local disk, and places that are no file system."""

import errno
import ntpath
import os
import sqlite3
import stat
import threading
from pathlib import Path

import pytest

from lightning_unlearn import Retrain, UnlearningError
from lightning_unlearn.records import files
from lightning_unlearn.records.ledger import Ledger
from tests.support import Net, fitted, loader, trainer_for


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_locks_is_refused_at_fit(monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", failing(code))
    with pytest.raises(UnlearningError, match="needs a file system with locks"):
        fitted(Retrain())


@pytest.mark.parametrize("name", ["SQLITE_IOERR_LOCK", "SQLITE_IOERR_RDLOCK", "SQLITE_BUSY"])
def test_a_lock_that_sqlite_cannot_take_is_not_blamed_on_space(monkeypatch, name):
    def connect(*_, **__):
        error = sqlite3.OperationalError("disk I/O error")
        error.sqlite_errorname = name
        raise error

    monkeypatch.setattr(sqlite3, "connect", connect)
    Path("ledger.sqlite").touch()
    with pytest.raises(UnlearningError, match="needs a file system with locks"):
        Ledger(Path()).facts()


def test_a_mount_that_cannot_sync_a_folder_is_served_and_a_failing_disk_is_not(monkeypatch):
    def folders_fail(code, fsync=os.fsync):
        monkeypatch.setattr(os, "fsync", lambda f: (failing(code) if stat.S_ISDIR(os.fstat(f).st_mode) else fsync)(f))

    folders_fail(errno.EINVAL)
    trainer, model = fitted(Retrain(), max_epochs=1)
    trainer.unlearn([3]).verify(model)
    folders_fail(errno.EIO)
    with pytest.raises(UnlearningError, match="Input/output error"):
        trainer.unlearn([4])


def test_a_file_that_shows_late_is_waited_for(monkeypatch):
    path = Path("late", "probe").absolute()
    threading.Timer(0.05, lambda: (path.parent.mkdir(), path.touch())).start()
    assert files.appears(path)
    monkeypatch.setattr(files, "CACHE_SECONDS", 0.0)
    assert not files.appears(path.with_name("never"))


def test_a_checkpoint_on_another_drive_is_listed_and_purged(monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("D:/runs", "C:/lineage"))
    trainer, _ = fitted(method := Retrain(dirpath="lineage #1?%20"), max_epochs=1)
    trainer.save_checkpoint("old.ckpt")
    assert trainer.unlearn([3]).leftovers == (Path("old.ckpt").resolve().as_posix(),)
    method.purge_checkpoints = True
    assert not trainer.unlearn([4]).leftovers
    assert not Path("old.ckpt").exists()


def test_a_url_as_the_root_needs_a_dirpath_unless_it_is_local():
    with pytest.raises(UnlearningError, match=r"'memory://runs'.*`dirpath`"):
        fitted(Retrain(), default_root_dir="memory://runs")
    assert not any(Path().iterdir())
    fitted(Retrain(dirpath="lineage"), default_root_dir="memory://runs", max_epochs=1)[0].unlearn([3])
    fitted(method := Retrain(), default_root_dir=Path("runs").absolute().as_uri(), max_epochs=1)
    assert method.dirpath == Path("runs/checkpoints/unlearning/0").absolute()
    assert sorted(map(str, Path().iterdir())) == ["lineage", "runs"]


def test_a_folder_that_was_named_after_a_url_is_still_found():
    _, model = fitted(Retrain(dirpath=Path("memory:/runs/checkpoints/unlearning/0").absolute()), max_epochs=1)
    (unstamped := Net()).load_state_dict(model.state_dict())
    later = trainer_for(Retrain(), default_root_dir="memory://runs", max_epochs=1)
    later.unlearn([3], model=unstamped, train_dataloaders=loader()).verify(unstamped)
