"""The folder of one model lineage: its layout, its lock and its cleaning."""

import errno
import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.copies import Copy, certificate_path, compare, restore
from lightning_unlearn.records.files import NEEDS_LOCKS, PARTIAL
from lightning_unlearn.records.history import History
from lightning_unlearn.records.ledger import Ledger

# The loader workers of a killed process hold its lock until they notice, which takes them up to 5 seconds.
LOCK_SECONDS = 10.0
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}


class Lineage:
    """The paths of a lineage, on any rank. Only rank 0 opens the ledger."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.ledger = Ledger(self.folder)
        self.state = self.folder / "state"  # what the method keeps
        self.scratch = self.folder / "scratch"  # the inner Trainers' root
        self.progress = self.scratch / "progress"  # of an unfinished request, for its next attempt
        self.initial = self.folder / "initial.pt"
        self.attributes = self.folder / "attributes.pt"  # the first values of those that training changed

    @classmethod
    def numbered(cls, root: Path) -> "Lineage":
        """A new folder under `root`. Making it claims the number, so parallel runs never share one."""
        root.mkdir(parents=True, exist_ok=True)
        used = [int(path.name) for path in root.iterdir() if path.name.isdecimal()]
        for number in itertools.count(max(used, default=-1) + 1):
            with suppress(FileExistsError):
                (root / str(number)).mkdir()
                break
        return cls(root / str(number))

    def checkpoint(self, number: int) -> Path:
        """Each request's clean checkpoint has a name of its own, so the ledger's commit alone puts it in use."""
        return self.folder / f"clean-{number:04d}.ckpt"

    def certificate(self, number: int) -> Path:
        """The copy of a certificate that is meant to be handed out."""
        return certificate_path(self.folder, number)

    def copies(self) -> list[int]:
        """The numbers of the certificates that have a file."""
        return [int(path.stem) for path in self.certificate(0).parent.glob("*.json") if path.stem.isdecimal()]

    def has_request_after(self, number: int) -> bool:
        """Whether the files of certificates show a later request than that one. Any rank may ask."""
        while self.certificate(number := number + 1).exists():
            with suppress(UnlearningError):
                if Certificate.load(self.certificate(number)).descends_from:
                    continue
            return True
        return False

    def owns(self, path: Path) -> bool:
        """Whether `path` is one of the library's files. The user's may lie in the same folder."""
        path, folder = path.resolve(), self.folder.resolve()
        return (path.parent == folder and path.match("clean-[0-9]*.ckpt")) or any(
            path.is_relative_to(folder / own.name) for own in (self.state, self.scratch)
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system lifts the lock of a killed one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / "lock", thread_local=False).acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UnlearningError(
                f"Another process is training or unlearning in {self.folder}. Try again when it has finished."
            ) from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            raise UnlearningError(f"Cannot lock {self.folder}: {error}. {NEEDS_LOCKS}") from error
        with held:
            yield

    def is_locked(self) -> bool:
        """Whether a fit or a request is running in the folder."""
        try:
            if (self.folder / "lock").exists():
                FileLock(self.folder / "lock").acquire(timeout=0).lock.release()
        except (
            OSError,
            NotImplementedError,
        ) as error:  # a folder that cannot be locked gives no way to tell
            return isinstance(error, Timeout)
        return False

    def read(self) -> History | None:
        """The ledger's history, or `None` in a folder that never had one."""
        history = self.ledger.history() if self.ledger.exists() else None
        # A certificate is copied out after its commit, so a copy that the ledger lacks shows that it was rolled back.
        if self.certificate(history.issued + 1 if history else 1).exists():
            raise UnlearningError(
                f"The ledger in {self.folder} is {'older than' if history else 'missing beside'} the certificates "
                "there, so earlier requests would be lost. Restore the latest ledger."
            )
        if history and history.latest:
            path = self.certificate(history.issued)
            if compare(path, history.latest) is Copy.FOREIGN:
                raise UnlearningError(
                    f"{self.ledger.path} did not issue {path}, so that request would be lost. Restore the ledger "
                    "that did, or move the file away if it is another model's."
                )
        return history

    def check_unused(self) -> None:
        """Refuse to start in a folder where cleaning would delete the user's own files."""
        for path in (self.state, self.scratch, *self.folder.glob("clean-[0-9]*.ckpt")):
            if path.exists():
                raise UnlearningError(
                    f"{self.folder} has no ledger, but holds {path.name!r}, a name that this library uses. Restore "
                    "the ledger if there was one, or give an empty folder as `dirpath`."
                )

    def clear_scratch(self) -> None:
        """Delete what an unfinished request left, but for its progress."""
        for path in set(self.scratch.glob("*")) - {self.progress}:
            _remove(path)

    def sweep(self, history: History) -> None:
        """Do what the latest commit left to do, and drop what never reached one. It is safe to repeat."""
        facts = history.facts
        stale = [path for path in self.folder.glob("clean-[0-9]*.ckpt*") if path.name != facts.checkpoint]
        obsolete = [self.folder / name for name in facts.obsolete]
        for path in (*stale, *obsolete, self.scratch, *self.state.glob(f"**/*{PARTIAL}")):
            _remove(path)
        self.restore_copies(last=2)  # the latest and the one that it names; all would cost more with each request

    def restore_copies(self, last: int | None = None) -> None:
        """Write the files of certificates that are missing or damaged: all, or the `last` few."""
        for entry in self.ledger.issued(last):
            restore(self.certificate(entry.number), entry.certificate)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
