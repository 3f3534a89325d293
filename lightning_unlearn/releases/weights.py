"""Everything that a certificate's digest covers, as files that need no class to be read."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn, strided

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.state import combine, digest_each, named_tensors, plain_name

WEIGHTS = "model.safetensors"  # the state dict, so that a strict `load_state_dict` takes it
BUFFERS = "buffers.safetensors"  # those that are not persistent, if there are any
EXTRA = "extra_state.pt"  # what safetensors cannot hold, if there is any
FILES = (WEIGHTS, BUFFERS, EXTRA)


def write_weights(model: nn.Module, folder: Path, certificate: str) -> None:
    """Write the model's files, marked with the digest of its `certificate`."""
    saved = {plain_name(name): value for name, value in model.state_dict().items()}
    values = named_tensors(model) | saved
    dense = {name: value for name, value in values.items() if isinstance(value, Tensor) and value.layout is strided}
    metadata = {"format": "pt", "certificate": certificate}  # Hugging Face's loaders ask for the first
    save_file(_apart({n: dense[n] for n in saved if n in dense}), folder / WEIGHTS, metadata)
    if buffers := {name: value for name, value in dense.items() if name not in saved}:
        save_file(_apart(buffers), folder / BUFFERS)
    if extra := {name: value for name, value in values.items() if name not in dense}:
        checkpoints.save(folder / EXTRA, {"state": checkpoints.plain(extra, [])})


def read_digests(folder: Path) -> tuple[str, str | None]:
    """The digest of the model in the files, and that of the certificate that they are marked with."""
    each: dict[str, str] = {}
    for path in (folder / name for name in FILES if (folder / name).exists()):
        found = digest_each(_read(path))
        if twice := sorted(each.keys() & found.keys()):  # the right copy would stand in for the one that is served
            raise UnlearningError(f"{path} gives {first_few(twice)} a second time.")
        each |= found
    with safe_open(folder / WEIGHTS, "pt") as file:
        return combine(each), (file.metadata() or {}).get("certificate")


def _read(path: Path) -> dict[str, Any]:
    try:
        values = dict(checkpoints.load(path)["state"]) if path.name == EXTRA else load_file(path)
        if not values and path.name != WEIGHTS:
            raise ValueError("it is empty")
        if any(plain_name(name) != name for name in values):  # two such names would share one digest
            raise ValueError("a name in it is not plain")
        return values
    except (SafetensorError, OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
        raise UnlearningError(f"Cannot read {path}: it was changed or is damaged ({str(error)!r:.200}).") from error


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, so a tied weight is written under each of its names."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        result[name] = tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())
    return result
