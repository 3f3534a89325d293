"""Tar shards, and WebDataset's pipelines over them, which are known by their shape and not imported."""

import copy
import gzip
import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.store.objects import fields_of, is_plain, reachable

_READERS = ("group_by_keys", "tarfile_samples")  # the stages that make samples
_LOCAL = re.compile(r"^(file:(//)?|pipe: *cat +)")  # WebDataset's other ways to name a file
_END = bytes(1024)  # the two empty blocks that end an archive


def without_keys(dataset: Any, keys: frozenset[str]) -> Any:
    """A pipeline that drops these samples as they leave the tar file, before they are shuffled, decoded or mixed."""
    stages = getattr(dataset, "__dict__", {}).get("pipeline")
    names = [getattr(getattr(stage, "f", stage), "__name__", "") for stage in stages] if type(stages) is list else []
    places = [place for place, name in enumerate(names, 1) if name in _READERS]
    if not places:
        return dataset

    def drop(samples: Iterable[Any]) -> Iterator[Any]:
        return (sample for sample in samples if sample["__key__"] not in keys)

    place = places[0] + (names[places[0] : places[0] + 1] == ["check_empty"])
    twin = copy.copy(dataset)
    twin.pipeline = [*dataset.pipeline[:place], drop, *dataset.pipeline[place:]]
    return twin


def local_shards(dataset: Any) -> list[Path]:
    """The tar files on this machine that a data set names."""
    names: set[str] = set()
    for value in reachable([dataset]):
        parts = list(fields_of(value).values()) if is_plain(value) else [value]
        if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike):
            parts = list(value)
        names.update(str(part) for part in parts if isinstance(part, str | os.PathLike))
    paths = (Path(_LOCAL.sub("", name)) for name in sorted(names) if name.endswith((".tar", ".tar.gz", ".tgz")))
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 - `is_file` fails on a long command


def check_whole(path: Path) -> None:
    """Refuse a shard without its end, which `tarfile` misses if the cut is at or in a header. Gzip is read through."""
    try:
        with tarfile.open(path) as archive:
            file: Any = archive.fileobj
            size = file.seek(0, os.SEEK_END)
            whole = size % 512 == 0
            if isinstance(file, io.BufferedReader):  # a compressed one has failed by now, if it is cut
                file.seek(max(size - len(_END), 0))
                whole &= file.read() == _END
    except (EOFError, tarfile.ReadError, gzip.BadGzipFile, zlib.error):
        whole = False
    if not whole:
        raise UnlearningError(f"The shard {path} is truncated, or is no tar file. Restore it.")
