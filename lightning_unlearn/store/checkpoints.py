"""Files of tensors, and the stamp that ties a model or a checkpoint to its lineage."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.store.holdings import check_settings, holds_trained
from lightning_unlearn.store.loading import without_frozen_files
from lightning_unlearn.store.seals import read_seal, write_sealed
from lightning_unlearn.store.state import Digests, combine, digest_each, plain_name

FORMAT_VERSION = 2
STAMP = "lightning_unlearn"  # the key in a checkpoint, and the attribute on a model
_MARK = "lightning_unlearn lineage "
_OUTLIVED: WeakSet[nn.Module] = WeakSet()  # the objects whose stamp passed a request that was served on another


@dataclass(frozen=True)
class Stamp:
    """A lineage's id, how many requests the weights have been through, and where the folder was last seen."""

    lineage: str
    requests: int
    folder: str

    @classmethod
    def of(cls, source: nn.Module | Mapping[str, Any]) -> "Stamp | None":
        """The stamp of a model or of a loaded checkpoint."""
        fields = (vars(source) if isinstance(source, nn.Module) else source).get(STAMP)
        if fields is None:
            return None
        _check_version(fields, "The checkpoint's stamp")
        return cls(fields["lineage"].removeprefix(_MARK), fields["requests"], fields["folder"])

    def as_dict(self) -> dict[str, Any]:
        """Plain data, so that a stamped model or checkpoint loads without this library."""
        lineage = _MARK + self.lineage
        return {"format_version": FORMAT_VERSION, "lineage": lineage, "requests": self.requests, "folder": self.folder}

    def mark(self, checkpoint: dict[str, Any], digests: Digests) -> None:
        """Stamp a checkpoint. The digests of what it leaves out let it be verified all the same."""
        present = set(map(plain_name, checkpoint["state_dict"]))
        absent = {name: text for name, text in digests.each.items() if name not in present}
        checkpoint[STAMP] = self.as_dict() | {"absent": absent}


def set_stamp(model: nn.Module, stamp: Stamp | None, *, reset: bool = False) -> None:
    """Stamp a model, or take its stamp away. `reset` says that a request has just reset its plain attributes."""
    if reset:
        _OUTLIVED.discard(model)
    elif stamp and missed_a_request(model, stamp.requests):
        _OUTLIVED.add(model)
    vars(model)[STAMP] = stamp and stamp.as_dict()


def missed_a_request(model: nn.Module, requests: int) -> bool:
    """Whether this very object is from before one of the `requests`, whatever has been loaded into it since."""
    return model in _OUTLIVED or ((held := Stamp.of(model)) is not None and held.requests < requests)


def index_of(path: Path) -> bytes:
    """All that a checkpoint file holds but its tensors, to be searched and not unpickled. Empty if it is unreadable."""
    try:
        with zipfile.ZipFile(path) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except Exception:  # zipfile can raise anything on a damaged file
        return b""


def lineage_of(path: Path) -> str | None:
    """The lineage that a checkpoint file is stamped with."""
    found = re.search(_MARK.encode() + rb"([0-9a-f]{32})", index_of(path))
    return found[1].decode() if found else None


def save(path: Path, content: Mapping[str, Any]) -> str:
    """Write tensors and plain data atomically, with the format's version. Returns the file's checksum."""
    with atomic_write(path) as file:
        return write_sealed(file, {**content, "format_version": FORMAT_VERSION})


def load(path: Path, checksum: str | None = None) -> dict[str, Any]:
    """Check and read what `save` wrote, or any checkpoint that needs no unpickling, onto the CPU.

    With the `checksum` that `save` returned, another file in its place is refused even if that one is intact.
    """
    if checksum is not None or not _is_bare_pickle(path):
        check_intact(path, checksum)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except UnlearningError:  # about its frozen weights
        raise
    except Exception as error:  # an unpickler can raise anything
        raise UnlearningError(
            f"Cannot read {path}: it is missing or damaged, or holds more than tensors and plain data "
            f"({type(error).__name__})."
        ) from error
    if not isinstance(content, dict):
        raise UnlearningError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    _check_version(content, str(path))
    return content


def check_intact(path: Path, checksum: str | None = None) -> str:
    """Refuse a file that is damaged, or has another `checksum`. Returns its checksum, for a file of any format."""
    try:
        found = read_seal(path)
    except Exception as error:  # so can zipfile
        raise UnlearningError(
            f"Cannot read {path}: it is missing or damaged ({error}). Restore it from a backup."
        ) from error
    if checksum not in (None, found):
        raise UnlearningError(
            f"Cannot use {path}: it is damaged, or is not the file that the ledger recorded. Restore the lineage's "
            "folder as a whole."
        )
    return found


def _is_bare_pickle(path: Path) -> bool:
    """Whether a file has the format of PyTorch before 1.6, which has no checksums. `torch.save` can still write it."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(1) == pickle.PROTO
    return False


def digest_of(model: nn.Module | str | os.PathLike[str], layout: str | None = None) -> str:
    """A certificate's `model_digest`, for a model or the path of a checkpoint or state dict.

    Args:
        layout: The certificate's record of what its clean checkpoint holds, if it has one.

    Raises:
        UnlearningError: if the file leaves out trained weights, whatever its stamp says of them, or a
            setting is not the layout's.
    """
    if isinstance(model, nn.Module):
        check_settings(layout, lambda name: getattr(model, name, None), "The model")
        return Digests.of(model, trusted=False).model
    state, buffers, absent = _parts(Path(model), layout)
    if not holds_trained(state, {*absent, *buffers}, layout):
        missing = sorted({*absent, *buffers} - set(map(plain_name, state)))
        raise UnlearningError(
            f"{model} does not hold the trained weights: its state dict lacks {first_few(missing)}. Verify the clean "
            "checkpoint that the request wrote, or a loaded model."
        )
    return combine(absent | digest_each({**buffers, **state}))


def left_out(path: str | os.PathLike[str]) -> list[str]:
    """The tensors that are not in a checkpoint, such as a frozen backbone's. `digest_of` has only their digests."""
    state, buffers, absent = _parts(Path(path))
    return sorted(absent.keys() - map(plain_name, [*state, *buffers]))


def _parts(path: Path, layout: str | None = None) -> tuple[dict[str, Any], dict[str, Any], dict[str, str]]:
    """A file's state dict, the buffers that a state dict has no place for, and the digests of what it leaves out."""
    with without_frozen_files() as lacking:
        content = load(path)
    if isinstance(settings := content.get("hyper_parameters"), Mapping):
        check_settings(layout, settings.get, path)
    stamp = content.get(STAMP, {})
    match stamp, content.get("state_dict", content):
        case dict(), dict() as state:
            parts = state, stamp.get("buffers", {}), stamp.get("absent", {})
            named = all(isinstance(part, dict) and all(isinstance(name, str) for name in part) for part in parts)
            if named and all(isinstance(text, str) for text in parts[2].values()):
                return parts[0], parts[1], parts[2] | lacking
    raise UnlearningError(f"{path} is not a checkpoint: its state dict or its stamp has the wrong form.")


def plain(value: Any, dropped: list[str], where: str = "") -> Any:
    """A copy of `value` that loads with `weights_only=True`. Entries that cannot are left out, and named."""
    if isinstance(value, Mapping):
        result: dict[Any, Any] = OrderedDict() if isinstance(value, OrderedDict) else {}
        for key, item in value.items():
            try:
                result[plain(key, dropped)] = plain(item, dropped, f"{where}{key}.")
            except TypeError:
                dropped.append(f"{where}{key}")
        if isinstance(result, OrderedDict):
            vars(result).update(vars(value))  # a state dict's module versions
        return result
    if isinstance(value, np.generic | os.PathLike):
        return plain(value.item() if isinstance(value, np.generic) else os.fspath(value), dropped)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size):
        return value
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = [plain(item, dropped, where) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    raise TypeError(type(value))


def _check_version(content: Mapping[str, Any], what: str) -> None:
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UnlearningError(
            f"{what} has format {content['format_version']}, and this release reads up to format {FORMAT_VERSION}. "
            "Upgrade lightning_unlearn."
        )
