"""Writes that a kill or a full disk cannot leave half done, and looks that a network's cache cannot mislead."""

import errno
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

LEDGER_FILE = "ledger.sqlite"
MAX_ID_BYTES = 1024
PARTIAL = ".partial"
CACHE_SECONDS = 65.0  # by default, NFS trusts what it knows of a folder for up to a minute
NEEDS_LOCKS = (
    "The folder needs a file system with locks: mount it with them (`flock` on Lustre, `lockd` for NFS), or give a "
    "`dirpath` on another."
)
_NO_FOLDER_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EBADF, errno.EACCES, errno.EPERM}


def now() -> str:
    """The time as every record states it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once all of it is on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)  # the new name must outlast a power cut before the ledger refers to it


def local_path(place: str) -> Path | None:
    """The path that Lightning takes a string for, or `None` for the URL of another file system."""
    place = re.sub(r"^(file|local):(//)?", "", place)
    return None if "://" in place else Path(place)


def write_once(path: Path, content: bytes) -> None:
    """Create a file whole, unless it exists. Of several writers, one wins."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(secrets.token_hex(8) + PARTIAL)
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            path.hardlink_to(partial)  # a rename would replace the winner's
        except FileExistsError:
            pass
        except OSError:  # SMB and many FUSE mounts have no links
            from filelock import FileLock

            with FileLock(path.with_name("lock"), timeout=60):
                if not path.exists():
                    partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
    sync_folder(path.parent.parent)


def appears(path: Path) -> bool:
    """Whether a file that another machine has written shows here, once any cached failure to find it has run out."""
    deadline = time.monotonic() + CACHE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        with suppress(OSError):  # opening a folder makes NFS ask its server again
            os.scandir(next(filter(Path.exists, path.parents))).close()
        time.sleep(0.1)
    return True


def sync_folder(path: Path) -> None:
    """Put a folder's list of names on disk, where the file system can."""
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:  # Windows, SMB and many FUSE mounts have no such call
            raise
