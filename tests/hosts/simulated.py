"""A machine with two CUDA cards, or with Apple's MPS, as torch and Lightning see it. It needs neither."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed as dist

from tests.hosts.simulated_tensors import HOST, UNSETTLED, Machine, with_calls_seen

CARDS = 2
_COLLECTIVES = ("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor")


@contextmanager
def simulated(kind="cuda"):
    """Within it, `accelerator=kind` works, in forked ranks too."""
    machine = Machine(kind)
    with pytest.MonkeyPatch.context() as patch:
        (_show_cards if kind == "cuda" else _show_mps)(machine, patch)
        _show_generator(getattr(torch, kind), patch)
        _save_places(machine, patch)
        engine, run, autocast = torch.autograd._engine_run_backward, threading.Thread.run, torch.autocast.__init__
        patch.setattr(torch.autograd, "_engine_run_backward", with_calls_seen(machine, engine))
        patch.setattr(threading.Thread, "run", lambda thread: machine.running()(run)(thread))
        patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k))
        with machine.running():
            yield machine


def _show_cards(machine, patch):
    def set_device(device):
        machine.current = machine.device(device).index

    answers = {"is_available": True, "device_count": CARDS, "get_device_name": "Simulated", "is_bf16_supported": True}
    answers |= {"get_device_capability": (7, 0), "is_current_stream_capturing": False, "_is_in_bad_fork": False}
    answers |= dict.fromkeys(("empty_cache", "synchronize", "Stream"))
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *args, answer=answer, **options: answer)
    patch.setattr(torch.cuda, "set_device", set_device)
    patch.setattr(torch.cuda, "current_device", lambda: machine.current)
    patch.setattr(torch.cuda, "stream", nullcontext)
    patch.setattr(torch.accelerator, "current_accelerator", lambda *args, **options: None)  # no stream to ask
    patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
    patch.setattr(torch.backends.cudnn, "version", lambda: 90000)
    patch.setattr(CUDAAccelerator, "set_nvidia_flags", lambda *args: None)
    patch.setattr(DDPStrategy, "determine_ddp_device_ids", lambda self: None)  # its streams are out of reach
    _show_nccl(machine, patch)


def _show_mps(machine, patch):
    patch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    patch.setattr("lightning.fabric.accelerators.mps.MPSAccelerator.is_available", staticmethod(lambda: True))
    patch.setattr(torch.mps, "empty_cache", lambda: None)


def _show_generator(module, patch):
    """The values come from the host's generator, whose state stands in for the device's."""
    patch.setattr(module, "get_rng_state", lambda device=None: torch.get_rng_state())
    patch.setattr(module, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
    patch.setattr(module, "manual_seed", torch.default_generator.manual_seed)


def _show_nccl(machine, patch):
    """Groups run on gloo. All but those that asked for it take only tensors on the rank's own card."""
    gloo, start, new_group = [], dist.init_process_group, dist.new_group

    def group_of(backend=None, **options):
        group = new_group(backend="gloo", **options)
        gloo.extend([group] if backend == "gloo" else [])
        return group

    def checked(collective, *args, **options):
        given = [*args, *options.values()]
        if not any(value is group for value in given for group in gloo):
            for value in given:
                if isinstance(value, torch.Tensor) and value.device != machine.device("cuda"):
                    raise RuntimeError(f"No backend type associated with device type {value.device}: NCCL needs CUDA.")
        return collective(*args, **options)

    patch.setattr(dist, "init_process_group", lambda backend, *args, device_id=None, **k: start("gloo", *args, **k))
    patch.setattr(dist, "new_group", group_of)
    patch.setattr(dist, "get_backend", lambda group=None: "gloo" if group in gloo else "nccl")
    for name in _COLLECTIVES:
        patch.setattr(dist, name, partial(checked, getattr(dist, name)))


def _save_places(machine, patch):
    """A saved tensor comes back on its device, unless `map_location` says otherwise."""

    def tag(storage):
        place = getattr(getattr(storage, "_untyped_storage", storage), "place", HOST)
        return None if place is UNSETTLED or place == HOST else str(place)

    def restore(storage, location):
        if location.startswith(machine.kind):
            getattr(storage, "_untyped_storage", storage).place = machine.device(location)
            return storage
        return None

    patch.setattr(torch.serialization, "_package_registry", [(0, tag, restore), *torch.serialization._package_registry])
