"""A request under `ddp_spawn` or `ddp_fork`, where the caller is none of the ranks."""

import tempfile
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_unlearn._lightning import host
from lightning_unlearn.engine.method import Method
from lightning_unlearn.engine.request import Request, Result
from lightning_unlearn.engine.scope import Arguments
from lightning_unlearn.errors import UnlearningError, explained
from lightning_unlearn.records.certificate import Certificate
from lightning_unlearn.records.files import atomic_write
from lightning_unlearn.store import checkpoints
from lightning_unlearn.store.attributes import ABSENT, ELSEWHERE, Attributes, write_attributes
from lightning_unlearn.store.checkpoints import STAMP, Stamp
from lightning_unlearn.store.objects import reachable
from lightning_unlearn.store.state import named_state, scrub_model, write_state


def serve_in_workers(method: Method, trainer: Trainer, model: LightningModule, arguments: Arguments) -> Result:
    """Run the request in new processes, and take over their model. It travels by file: a large return value blocks."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            host.launch(trainer, _work, method, trainer, model, arguments, folder)
        except Exception as error:
            for path in sorted(folder.glob("failure-*.txt"), key=lambda path: path.stat().st_mtime_ns):
                raise UnlearningError(path.read_text("utf-8")) from error
            raise
        content = checkpoints.load(folder / "result.pt")
    result = Result(
        Certificate.from_json(content["certificate"]),
        Stamp(**content[STAMP]),
        content["cost"],
        [*content["attributes"]],
        content["metrics"],
    )
    model.configure_model()
    trainer.precision_plugin.convert_module(model)
    if content["state"].keys() != named_state(model).keys():
        raise UnlearningError(
            "The request is done, but the caller's model lacks layers that were built in the workers. Load the clean "
            f"checkpoint in {result.stamp.folder}, or build the layers in `__init__` or `configure_model`."
        )
    write_state(model, content["state"])
    # As after a spawned fit, the caller does without an object that only the workers built.
    write_attributes(model, content["attributes"])
    scrub_model(model)
    result.certificate.verify(model)
    return result


def _work(method: Method, trainer: Trainer, model: LightningModule, arguments: Arguments, folder: Path) -> None:
    for tensor in (value for value in reachable(model.modules(), ELSEWHERE) if isinstance(value, Tensor)):
        if tensor.is_cpu and not tensor.is_sparse and tensor.is_shared():  # with the caller, and with the other ranks
            tensor.data = tensor.data.clone()
    try:
        with explained():
            result = Request(method, trainer, model, arguments).serve()
    except UnlearningError as error:
        with atomic_write(folder / f"failure-{trainer.local_rank}.txt") as file:
            file.write(str(error).encode(errors="replace"))
        raise
    if trainer.local_rank == 0:
        content = {"state": named_state(model), "certificate": result.certificate.to_json(), "cost": result.cost}
        content["metrics"] = result.metrics
        attributes = Attributes(model).values
        content["attributes"] = {name: attributes.get(name, ABSENT) for name in result.reset}
        checkpoints.save(folder / "result.pt", checkpoints.plain(content | {STAMP: vars(result.stamp)}, []))
