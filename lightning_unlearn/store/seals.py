"""The checksum at the end of a file of tensors. It is the zip archive's comment, which `torch.load` passes over."""

import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import torch
from xxhash import xxh3_128

_MARK = b"lightning_unlearn xxh3-128 "
_COMMENT = len(_MARK) + 32
_OPENING = struct.pack("<H", _COMMENT) + _MARK  # an archive ends with its comment's length, and the comment
_NO_COMMENT = b"\0\0"
_BLOCK = 1 << 18  # stays in the processor's cache between the read and the hash
_DOS_FOLDER = 0x10


class _Hashing:
    """A file that hashes what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.flush, self.hasher = file, file.flush, xxh3_128()

    def write(self, content: bytes) -> int:
        self.hasher.update(content)
        return self.file.write(content)


def write_sealed(file: BinaryIO, content: Mapping[str, Any]) -> str:
    """Write what `torch.save` writes and then its checksum, which is also returned."""
    hashing = _Hashing(file)
    torch.save(content, cast(IO[bytes], hashing))
    checksum = hashing.hasher.hexdigest()
    file.seek(-len(_NO_COMMENT), os.SEEK_END)
    file.write(_OPENING + checksum.encode())
    return checksum


def read_seal(path: Path) -> str:
    """The checksum of a file. A damaged one raises whatever its reader stumbles on."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        body = file.seek(max(size - _COMMENT - len(_NO_COMMENT), 0))
        ending = file.read()
        if not ending.startswith(_OPENING):  # a file of format 1, or the user's own
            _check_archive(file)
            return _hash(file, size).hexdigest()
        hasher = _hash(file, body)
    hasher.update(_NO_COMMENT)
    if ending != _OPENING + hasher.hexdigest().encode():
        raise ValueError("wrong checksum")
    return hasher.hexdigest()


def _hash(file: BinaryIO, size: int) -> xxh3_128:
    hasher = xxh3_128()
    file.seek(0)
    for start in range(0, size, _BLOCK):
        hasher.update(file.read(min(_BLOCK, size - start)))
    return hasher


def _check_archive(file: BinaryIO) -> None:
    """Check the CRCs that `torch.save` writes and `torch.load` ignores, and that both read the same bytes."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            # PyTorch reads nothing for a member that is marked as a folder, and leaves the tensor's memory as it is.
            skipped = member.external_attr & _DOS_FOLDER and member.file_size
            if skipped or (member.compress_type == zipfile.ZIP_STORED and member.compress_size != member.file_size):
                raise ValueError("wrong directory")
        if any(member.CRC for member in members) and archive.testzip():  # `set_crc32_options(False)` writes zeros
            raise ValueError("wrong CRC")
