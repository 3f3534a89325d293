"""The one stored copy of a frozen backbone, which clean checkpoints leave out."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.store.checkpoints import STAMP, load
from lightning_unlearn.store.state import digest_each, plain_name

BACKBONE_FILE = "backbone.pt"  # in a lineage's state folder


def complete(checkpoint: dict[str, Any], own: Mapping[str, Any], folders: Iterable[Path]) -> None:
    """Put what a checkpoint leaves out back into its state dict, checked against the digests in its stamp.

    It comes from the model's `own` state dict if that fits, or else from the first of the lineage `folders` that does.
    """
    absent = checkpoint.get(STAMP, {}).get("absent", {})
    names = {plain_name(name): name for name in own if plain_name(name) in absent}
    expected = {name: absent[name] for name in names}
    paths = list(dict.fromkeys(folder / "state" / BACKBONE_FILE for folder in folders))

    def sources() -> Iterable[Mapping[str, Any]]:
        yield {name: own[key] for name, key in names.items()}
        yield from (load(path)["tensors"] for path in paths if path.is_file())

    for source in sources():
        if digest_each({name: value for name, value in source.items() if name in names}) == expected:
            checkpoint["state_dict"].update({key: source[name] for name, key in names.items()})
            return
    raise UnlearningError(
        "This checkpoint holds the head alone. The backbone in hand is not the one that it was fitted on, and that "
        f"one is not at {first_few([str(path) for path in paths])}. Pass the same pretrained backbone, or load the "
        "checkpoint from within its lineage's folder."
    )
