"""The one stored copy of a lineage's frozen weights. Other files give their digests, and `torch.load` puts them back.

Each `frozen-*.pt` maps digests to tensors, and no digest is in two of them.
"""

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.files import PARTIAL
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.loading import LACKING, Call, file_in_load
from lightning_unlearn.store.state import digest, named_tensors, plain_name

_PACKS = "frozen-" + "[0-9a-f]" * 16 + ".pt"
# Below either, the saving is not worth a checkpoint that needs a second file.
_LEAST_BYTES = 1 << 18
_LEAST_SHARE = 0.1
_UNREAD: ContextVar[Collection[str]] = ContextVar("unread", default=())


def frozen_digests(model: nn.Module, now: Mapping[str, str], start: Mapping[str, str]) -> dict[str, str]:
    """The tensors to store once, with their digests `now`: those that take no gradient, and were there at the start."""
    tensors, first = named_tensors(model), set(start.values()) - {"lazy"}
    dense = {n: t for n, t in tensors.items() if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided}
    frozen = {name: tensor for name, tensor in dense.items() if not tensor.requires_grad and now.get(name) in first}
    size = sum(tensor.nbytes for tensor in set(frozen.values()) if isinstance(tensor, nn.Parameter))
    if size < max(_LEAST_BYTES, _LEAST_SHARE * sum(tensor.nbytes for tensor in set(dense.values()))):
        return {}
    return {name: now[name] for name in frozen}


def stow(lineage: Lineage, state: Mapping[str, Any], frozen: Mapping[str, str]) -> Any:
    """What to give `checkpoints.save` in place of `state`, which then loads whole from any file in the folder.

    The tensors whose digests `frozen` gives are stored now, unless the folder has them intact. One rank calls this.
    """
    stowed = {name: frozen[plain_name(name)] for name in state if plain_name(name) in frozen}
    if not stowed:
        return state
    _keep(lineage.folder, {text: state[name] for name, text in stowed.items()})
    rest = OrderedDict((name, None if name in stowed else value) for name, value in state.items())
    vars(rest).update(getattr(state, "__dict__", {}))  # a state dict's module versions
    owners: dict[tuple[int, str], str] = {}
    ties = {name: owners.setdefault((state[name].data_ptr(), text), name) for name, text in stowed.items()}
    return Call(whole_state, (rest, stowed, {n: owner for n, owner in ties.items() if n != owner}, str(lineage.folder)))


def load_with(path: Path, at_hand: Collection[str]) -> dict[str, Any]:
    """As `checkpoints.load`, but the stowed tensors whose digests are `at_hand` are not read, and load as `None`."""
    token = _UNREAD.set(at_hand)
    try:
        return checkpoints.load(path)
    finally:
        _UNREAD.reset(token)


def whole_state(state: dict[str, Any], stowed: dict[str, str], ties: dict[str, str], last_seen: str) -> dict[str, Any]:
    """Undo `stow` during `torch.load`, from the folder that the file lies in, or else from where that was last seen."""
    file, stowed = file_in_load(), {name: text for name, text in stowed.items() if text not in _UNREAD.get()}
    folders = [*([] if file is None else (*file.absolute().parents, *file.resolve().parents)), Path(last_seen)]
    found = _read(set(stowed.values()), [pack for folder in dict.fromkeys(folders) for pack in _packs(folder)])
    lacking = {name: text for name, text in stowed.items() if text not in found}
    if (noted := LACKING.get()) is not None:
        noted.update({plain_name(name): text for name, text in lacking.items()})
    elif lacking:
        raise UnlearningError(
            f"{file or 'This checkpoint'} needs the frozen weights {first_few([*lacking])}, but no `frozen-*.pt` "
            f"beside it or in {last_seen} has them. Copy those files along with it, or restore them from a backup."
        )
    device = next((value.device for value in state.values() if isinstance(value, Tensor)), "cpu")  # `map_location`
    used: set[str] = set()
    for name, text in stowed.items():
        if name in lacking:
            del state[name]
        else:  # tensors that are merely equal must not come to share memory
            state[name] = state[ties[name]] if name in ties else found[text].to(device, copy=text in used)
            used.add(text)
    return state


def prune(lineage: Lineage, checkpoint: Path) -> None:
    """Erase what neither the clean `checkpoint` nor any kept file refers to. An adopted start has seen the rows."""
    for partial in lineage.folder.glob(_PACKS + PARTIAL):
        partial.unlink()
    held = {pack: _digests_in(pack) for pack in _packs(lineage.folder)}
    unused = set().union(*held.values()) - _digests_in(checkpoint) if held else set()
    for path in (*lineage.folder.glob("*.pt"), *lineage.state.rglob("*.pt")) if unused else ():
        unused -= set() if path in held else _digests_in(path)
    for pack, texts in held.items():
        if texts & unused:
            if texts - unused:
                _write(lineage.folder, _read(texts - unused, [pack]))
            pack.unlink()


def _keep(folder: Path, tensors: dict[str, Tensor]) -> None:
    new, damaged = dict(tensors), []
    for pack in _packs(folder):
        try:
            checkpoints.check_intact(pack)
        except UnlearningError:
            damaged.append(pack)
        else:
            new = {text: new[text] for text in new.keys() - _digests_in(pack)}
    written = _write(folder, new) if new else None
    for pack in damaged:  # `prune` cannot tell what it holds
        if pack != written:
            pack.unlink()


def _write(folder: Path, tensors: Mapping[str, Tensor]) -> Path:
    def alone(tensor: Tensor) -> Tensor:  # a view is saved with all of its storage
        return tensor.detach().to("cpu", copy=tensor.untyped_storage().nbytes() != tensor.nbytes)

    path = folder / f"frozen-{digest(sorted(tensors))[:16]}.pt"
    checkpoints.save(path, {"tensors": {text: alone(tensors[text]) for text in sorted(tensors)}})
    return path


def _read(wanted: Collection[str], packs: list[Path]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    damage = None
    for pack in packs:
        if len(found) < len(wanted):
            try:
                found |= {text: tensor for text, tensor in checkpoints.load(pack)["tensors"].items() if text in wanted}
            except UnlearningError as error:
                damage = damage or error
    if damage and len(found) < len(wanted):
        raise damage
    return found


def _packs(folder: Path) -> list[Path]:
    return sorted(folder.glob(_PACKS))


def _digests_in(path: Path) -> set[str]:
    """Each string of a digest's form in a file's pickle, which starts one with `X` and its length."""
    return {text.decode() for text in re.findall(rb"X@\0\0\0([0-9a-f]{64})", checkpoints.index_of(path))}
