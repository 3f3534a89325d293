"""How the processes of a distributed run agree, and fail, together."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from lightning_unlearn._lightning.signals import stop_if_asked
from lightning_unlearn.errors import UnlearningError

T = TypeVar("T")


_PATIENCE = timedelta(days=30)  # a rank with nothing to do may wait for as long as the others train
_CONNECTING = timedelta(seconds=60)
_GLANCE = timedelta(seconds=0.25)


@cache
def _patient_group(world: object) -> tuple[Any, torch.device]:
    """A group for long waits, and the device of its tensors. Gloo waits idly, and notices a peer that died."""
    failures: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, None)  # a late rank must not look like one that gloo cannot reach
    dist.all_gather_object(failures, _gloo_failure())
    if not any(failures):
        return dist.new_group(backend="gloo", timeout=_PATIENCE), torch.device("cpu")
    problem = (
        f"The ranks cannot reach each other over gloo: {next(filter(None, failures))}\n"
        "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
    )
    if dist.get_backend() != "nccl":
        raise UnlearningError(problem)
    if dist.get_rank() == 0:
        warnings.warn(f"{problem} Until then they wait in NCCL, which may not notice a rank that died.", stacklevel=1)
    return dist.new_group(timeout=_PATIENCE), _own_device()


def _own_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _gloo_failure() -> str | None:
    """Gloo takes the address of the host's name, which may be a loopback where NCCL finds the network."""
    try:
        group: Any = dist.new_group(backend="gloo", timeout=_CONNECTING)
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
    except RuntimeError as error:
        return str(error)
    return None


class Ranks:
    """The ranks of one Trainer. Every rank must make the same calls in the same order."""

    _group: Any

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._group, self._device = _patient_group(dist.group.WORLD) if size > 1 else (None, torch.device("cpu"))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        stop_if_asked()
        values = [value] * self.size
        if self.size > 1:
            self._meet()
            dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """One rank's value, on every rank."""
        values = [value]
        if self.size > 1:
            self._meet()
            dist.broadcast_object_list(values, source, self._group)
        return values[0]

    @torch.no_grad()
    def broadcast_(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite tensors with one rank's."""
        for tensor in tensors if self.size > 1 else ():
            copy = tensor.to(self._device).contiguous()
            if copy.numel():
                self._run(dist.broadcast, copy.view(-1).view(torch.uint8), src=source)
                tensor.copy_(copy)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up a contiguous tensor over the ranks, in place, on its own device."""
        if self.size > 1 and tensor.is_cpu:
            self._run(dist.all_reduce, total := tensor.to(self._device))
            tensor.copy_(total)
        elif self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        """Do work that talks to no other rank. If it fails on one rank, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(str(error) if isinstance(error, UnlearningError) else f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise UnlearningError(f"On rank {rank}: {failure}")
        return result

    def on_zero(self, work: Callable[[], T]) -> T:
        """Do work on rank 0 alone, and share its result or its failure."""
        result: Any = self.together(lambda: work() if self.rank == 0 else None)
        shared: T = self.broadcast(result)
        return shared

    def agree(self, value: object, refusal: str) -> None:
        """Refuse on every rank, unless all hold the same value."""
        if any(other != value for other in self.gather(value)):
            raise UnlearningError(refusal)

    def _meet(self) -> None:
        """Wait for the others here, and not in a collective on objects, which no signal can interrupt."""
        self._run(dist.all_reduce, torch.zeros(1, device=self._device))

    def _run(self, collective: Callable[..., Any], tensor: Tensor, **options: Any) -> None:
        """Python runs a signal's handler only between two waits. NCCL would take a short one for a failure."""
        stop_if_asked()
        work = collective(tensor, group=self._group, async_op=True, **options)
        while tensor.is_cpu and not work.is_completed():
            with suppress(RuntimeError):  # the time is up, or it has failed, which the last wait reports
                work.wait(_GLANCE)
        work.wait()
