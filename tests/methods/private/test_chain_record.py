"""The record of a chain counts every step that its weights have been through."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_unlearn import UnlearningError
from lightning_unlearn.methods.private.chain import STOPPED, Chain, Snapshot
from lightning_unlearn.methods.private.steps import Sampling
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.store.state import Digests

FOLDER = Path("state")


def chain_of(*stretches, kept=(0, 4), **fields):
    snapshots = [Snapshot(step, f"step-{step:08d}-file.pt", f"model {step}") for step in kept]
    return Chain(Sampling(0.1, 5.0, 1.0, 2.0), 3, 9, {}, stretches, snapshots=snapshots, **fields)


def stored(chain, **changes):
    return Chain.of(json.loads(json.dumps(chain.as_json())) | changes)


def steps_kept(chain):
    return [snapshot.step for snapshot in chain.snapshots]


def test_it_is_read_as_it_was_written_or_refused():
    chain = chain_of((4, 50), (2, 48))
    assert stored(chain) == chain and Chain.of({}) is None
    with pytest.raises(UnlearningError, match="Upgrade"):
        stored(chain, format_version=chain.format_version + 1)
    with pytest.raises(UnlearningError, match="LinearProbe"):
        Chain.of({"notes": {}})
    chain.check_sound()
    with pytest.raises(UnlearningError, match=r"No bound covers.*The rows mix"):
        stored(chain, void="The rows mix.").check_sound()


@pytest.mark.parametrize(
    ("step", "stretches", "kept", "idle"),
    [
        (7, ((4, 50), (2, 48), (1, 47)), [0, 4, 6], 2),
        (6, ((4, 50), (2, 48)), [0, 4, 6], 2),
        (4, ((4, 50),), [0, 4], 0),
        (3, ((3, 50),), [0], 0),
    ],
)
def test_going_back_drops_the_later_snapshots_and_going_on_adds_steps(step, stretches, kept, idle):
    chain = chain_of((4, 50), (2, 48), kept=(0, 4, 6), idle=2, earlier=5)
    chain.move_to(step, 47)
    assert (chain.stretches, steps_kept(chain), chain.idle, chain.earlier) == (stretches, kept, idle, min(step, 5))


def test_idle_steps_are_charged_on_the_latest_rows_and_a_request_forgets_all_other_weights():
    chain = chain_of((1, 50), (1, 49), (2, 48), known={"early": 2, "last": 4}, abandoned=["old"])
    chain.idle_until(6, [6])
    chain.idle_until(9, [8, 9])
    assert (chain.stretches[-1], chain.idle, steps_kept(chain)) == ((7, 48), 5, [0, 4, 6, 8, 9])
    assert (chain.known, chain.stopped) == ({"early": 2, "last": 9}, {"last": 4})
    assert {snapshot.digest for snapshot in chain.snapshots[1:]} == {"model 4"}
    chain.know_only("clean")
    assert (chain.known, chain.stopped, chain.abandoned) == ({"clean": 9}, {}, [])


@pytest.mark.parametrize(
    ("length", "idle", "steps", "kept", "owed", "assumed"),
    [
        (9, 0, 9, [0, 2, 9], 0, []),
        (9, 5, 4, [0, 2, 4], 9, []),
        (11, 8, 4, [0, 2, 4], 18, [STOPPED]),  # it had stood still before, too
        (11, 3, 11, [0, 2, 11], 18, [STOPPED]),
    ],
)
def test_format_1_still_owes_the_steps_that_it_skipped(length, idle, steps, kept, owed, assumed):
    old = chain_of((length, 50), kept=(0, 2, 4), idle=idle, known={"early": 2, "last": length})
    old.snapshots[-1] = Snapshot(length, old.snapshots[-1].file, "model 4")
    chain = stored(old, format_version=1)
    assert (chain.stretches, steps_kept(chain), chain.owed, chain.assumptions) == (((steps, 50),), kept, owed, assumed)
    assert (chain.earlier, chain.known, chain.cut) == (steps, {"early": 2, "last": steps}, steps < length)
    assert chain.idle == idle - (length - steps) and stored(chain) == chain


def test_a_snapshot_brings_back_its_model_from_any_other():
    model, chain, states = nn.Linear(2, 1), chain_of(kept=()), []
    for step in (0, 0, 3, 5, 5):
        chain.move_to(step, 50)
        model.bias.detach().add_(1)
        chain.keep(Lineage(Path()), model, Digests.of(model), write=True)
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        assert chain.known[Digests.of(model).weights] == step
    assert steps_kept(chain) == [0, 0, 3, 5]
    assert [path.name[:13] for path in chain.unnamed(FOLDER)] == ["step-00000005"]
    del states[3]
    for snapshot, state in zip(chain.snapshots, states, strict=True):
        other = nn.Linear(2, 1)
        torch.testing.assert_close(chain.read(FOLDER, snapshot, Digests.of(other)), state, rtol=0, atol=0)
    for stranger in (nn.Linear(2, 1, bias=False), nn.BatchNorm1d(1)):
        with pytest.raises(UnlearningError, match="not built like"):
            chain.read(FOLDER, chain.snapshots[-1], Digests.of(stranger))
    (FOLDER / chain.snapshots[0].file).unlink()
    with pytest.raises(UnlearningError, match="as a whole"):
        chain.read(FOLDER, chain.snapshots[-1], Digests.of(other))
