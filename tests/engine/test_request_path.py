"""What the engine hands to a method, and what it certifies, stores and deletes. The method here takes no step."""

import copy
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset
from torchmetrics import SumMetric

from lightning_unlearn import Retrain, UnlearningCallback, UnlearningError
from lightning_unlearn.engine.needs import Ability, Needs
from lightning_unlearn.engine.run import Outcome
from lightning_unlearn.records import tickets
from lightning_unlearn.records.lineage import Lineage
from lightning_unlearn.records.queue import RequestQueue
from tests.support import Net, People, flip, loader, same_bits, trainer_for

LINEAGE = Path("lineage")


class Stub(UnlearningCallback):
    """Fills the model with the number of the request, and notes what it was given."""

    def __init__(self, ids="names", purge_checkpoints=False, **outcome):
        super().__init__(dirpath=LINEAGE, ids=ids, purge_checkpoints=purge_checkpoints)
        self.outcome, self.removed, self.tidied, self.fails = outcome, [], 0, None

    def forget(self, run, plan):
        assert self.fails != "forget"
        assert Lineage(LINEAGE).is_locked() and not run.trainer.callback_metrics
        assert not list(run.lineage.scratch.glob("*.ckpt"))
        self.removed.append(run.removed.astype(str).tolist())
        self.rows = None if run.rows is None else run.rows.ids.astype(str).tolist()
        self.validation = run.validation()
        for tensor in (*run.model.parameters(), *run.model.buffers()):
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                tensor.detach().fill_(run.number)
        return Outcome(**{"parameters": {"bound": "exact"}, "reference": "A constant."} | self.outcome)

    def tidy(self, run):
        assert self.fails != "tidy"
        self.tidied += 1


class Prepared(Stub):
    needs = Needs(prepared=True, reads_retained=False)


class Rowless(Stub):
    needs = Needs(forgets_rows=False, reads_retained=False)


class Blind(Stub):
    needs = Needs(reads_retained=False)


class Counting(Stub):
    needs = Needs(rows=Ability.COUNT)


class Small(Net):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("unsaved", torch.zeros(1), persistent=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Flow(IterableDataset):
    def __iter__(self):
        return iter(Subset(People(), range(4)))


def people(*numbers):
    return loader(People(numbers or range(6)))


def fitted(method, model=None, data=None, *callbacks, **flags):
    trainer, model = trainer_for(method, *callbacks, max_epochs=1, **flags), model or Small()
    trainer.fit(model, people() if data is None else data)
    return trainer, model


def unlearn(method, forget, model, **arguments):
    return trainer_for(method).unlearn(forget, model=model, **{"train_dataloaders": people()} | arguments)


def refused(message):
    return pytest.raises(UnlearningError, match=message)


def counts(certificate):
    return certificate.num_forgotten, certificate.num_retained


def assumes(certificate, words):
    return any(words in sentence for sentence in certificate.assumptions)


def history():
    return Lineage(LINEAGE).read()


def write(*names):
    for name in names:
        (LINEAGE / name).parent.mkdir(exist_ok=True)
        (LINEAGE / name).touch()


def test_requests_add_up_and_each_certificate_counts_rows():
    trainer, model = fitted(method := Stub(), data=people(0, 1, 1, 2, 3, 4))
    write("scratch/hpc_ckpt_1.ckpt")
    first = trainer.unlearn(["p1"], request_id="T-1", val_dataloaders=people(1, 7))
    assert method.rows == ["p0", "p2", "p3", "p4"] and [len(batch[0]) for batch in method.validation] == [1]
    assert all(parameter.grad is None for parameter in model.parameters())
    second = trainer.unlearn(["p1", "p2", "stranger"], missing="ignore", retain=people(0, 1, 3))
    assert (method.removed, method.rows) == ([["p1"], ["p2"]], ["p0", "p3"])
    assert (counts(first), counts(second)) == ((2, 4), (3, 2))
    assert (first.previous, first.request_id, second.previous, second.request_id) == (None, "T-1", first.digest, None)
    assert first.assumptions == second.assumptions == ()
    assert [(entry.ids, entry.ignored) for entry in Lineage(LINEAGE).ledger.entries()] == [(1, 0), (2, 1)]
    assert not list(Lineage(LINEAGE).ledger.contents().chain_problems())
    assert (method.tidied, history().facts.swept, method.checkpoint_path.name) == (2, True, "clean-0002.ckpt")
    second.verify(method.checkpoint_path)


def test_a_request_that_cannot_be_right_is_refused_unrecorded():
    trainer, model = fitted(Stub())
    for forget, arguments, message in [
        ([], {}, "request is empty"),
        (["p1", "p9"], {}, "never trained on"),
        (People(range(6)).names, {}, "leave no rows"),
        (["p1"], {"trained_ids": ["p1", "p9"]}, "lacks 'p9'"),
        (["p1"], {"ckpt_path": "last"}, "no checkpoint"),
    ]:
        with refused(message), pytest.warns(UserWarning) if "ckpt_path" in arguments else nullcontext():
            trainer.unlearn(forget, **arguments)
    with refused("does not know this model's weights"):
        unlearn(Stub(), ["p1"], Small())
    with refused("needs the state"):
        unlearn(Prepared(), ["p1"], model)
    hoarder = Callback()
    hoarder.average = torch.ones(3)
    with refused("holds a tensor"):
        trainer_for(Stub(), hoarder).unlearn(["p1"], model=model, train_dataloaders=people())
    assert not Lineage(LINEAGE).ledger.entries()
    assert counts(trainer.unlearn(["p1"], trained_ids=["p1", "p2"])) == (1, 5)


def test_an_unfinished_request_is_part_of_the_next():
    trainer, _ = fitted(method := Stub())
    method.fails = "forget"
    for forget, ticket in ((["p1"], "T-1"), (["p1", "p2"], None)):
        with refused("AssertionError"):
            trainer.unlearn(forget, request_id=ticket)
    method.fails = None
    certificate = trainer.unlearn(["stranger"], missing="ignore", retain=people(0, 3, 4, 5, 5))
    assert (method.removed, counts(certificate), certificate.request_id) == ([["p1", "p2"]], (2, 4), "T-1")
    assert [entry.ids for entry in Lineage(LINEAGE).ledger.entries()] == [1, 1, 1]
    assert not list(Lineage(LINEAGE).ledger.contents().chain_problems())


def test_strangers_are_kept_out_of_later_training_and_get_no_certificate_of_their_own():
    trainer, model = fitted(method := Stub())
    with refused("nothing to certify"):
        trainer.unlearn(["p8"], missing="ignore")
    certificate = trainer.unlearn(["p1"])
    assert trainer.unlearn(["p8", "p9"], missing="ignore") == certificate
    assert (method.removed, method.tidied) == ([["p1"]], 3)
    assert not list(Lineage(LINEAGE).ledger.contents().chain_problems())
    trainer, _ = fitted(Stub(), model, loader(People(range(10), erased={1, 8, 9})))
    with refused("has changed since the latest certificate"):
        trainer.unlearn(["p1"])


def test_a_repeated_request_gives_an_old_model_the_certified_weights():
    class Remembering(Small):
        def training_step(self, batch, batch_idx):
            self.seen = True
            return super().training_step(batch, batch_idx)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = "clean"

        def on_load_checkpoint(self, checkpoint):
            self.note = checkpoint["note"]

    trainer, model = fitted(method := Stub(), Remembering())
    old = Remembering()
    old.load_state_dict(model.state_dict())
    old.seen, old.layers[0].bias.grad = True, torch.ones(2)
    certificate = trainer.unlearn(["p1"])
    assert not hasattr(model, "seen")
    assert unlearn(Stub(), ["p1"], old) == certificate and same_bits(old, model)
    assert (old.note, hasattr(old, "seen"), old.layers[0].bias.grad) == ("clean", False, None)

    old.unsaved += 1
    old.load_state_dict = lambda *_, **__: old.layers[0].bias.detach().zero_()
    with refused("digest differs"):
        unlearn(Stub(), ["p1"], old)
    path = method.checkpoint_path
    flip(path, path.read_bytes().index(torch.ones(12).numpy().tobytes()), 1)
    with refused("damaged"):
        unlearn(Stub(), ["p2"], Remembering(), ckpt_path=path)


def test_a_method_keeps_its_state_and_the_next_method_deletes_it():
    trainer, model = fitted(method := Prepared(state={"step": 1}, obsolete=[LINEAGE.absolute() / "state/old.pt"]))
    write("state/old.pt", "state/new.pt")
    trainer.unlearn(["p1"])
    method.outcome = {"leftovers": [LINEAGE.absolute() / "state/new.pt"]}
    certificate = trainer.unlearn(["p2"])
    assert (certificate.leftovers, counts(certificate)) == (("state/new.pt",), (2, 4))
    assert history().facts.state == {"step": 1} and [path.name for path in LINEAGE.glob("state/*")] == ["new.pt"]
    unlearn(Stub(), ["p3"], model)
    assert (history().facts.method, history().facts.state, (LINEAGE / "state").exists()) == ("Stub", {}, False)


def test_an_erasure_stays_due_until_its_own_method_has_done_it():
    trainer, model = fitted(method := Prepared())
    write("state/rows.pt")
    method.fails = "tidy"
    with refused("AssertionError"):
        trainer.unlearn(["p1"])
    assert (history().requests, history().facts.swept) == (1, False)
    unlearn(other := Stub(), ["p1", "stranger"], model, missing="ignore")
    assert (other.tidied, history().facts.swept) == (0, False)
    method.fails = None
    assert counts(trainer.unlearn([])) == (1, 5)
    assert (method.removed, method.tidied, history().facts.swept) == ([["p1"]], 1, True)


@pytest.mark.parametrize("purges", [False, True])
def test_an_old_checkpoint_is_deleted_or_listed(purges):
    trainer, _ = fitted(Stub(purge_checkpoints=purges))
    trainer.save_checkpoint("old.ckpt")
    assert trainer.unlearn(["p1"]).leftovers == (() if purges else ("../old.ckpt",))
    assert Path("old.ckpt").exists() is not purges


def test_a_checkpoint_that_was_loaded_is_listed_and_only_one_of_the_lineage_is_ever_deleted():
    plain = trainer_for(max_epochs=1)
    plain.fit(Small(), people())
    plain.save_checkpoint("old.ckpt")
    method = Stub(purge_checkpoints=True, obsolete=[Path("old.ckpt").absolute()])
    assert unlearn(method, ["p1"], Small(), ckpt_path="old.ckpt").leftovers == ("../old.ckpt",)
    assert Path("old.ckpt").exists()


@pytest.mark.parametrize("left_out", ["layers.0.bias", "layers.3.bias", "layers.3.weight", "renamed"])
def test_a_hook_can_leave_only_constants_out_of_the_clean_checkpoint(left_out):
    class Sparing(Small):
        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {f"x.{name}": state[name] for name in state} if left_out == "renamed" else state
            state.pop(left_out, None)

    model = Sparing()
    model.layers[0].bias.requires_grad_(False)
    trainer, _ = fitted(method := Stub(), model)
    model.layers[3].bias.requires_grad_(False)
    trainer.unlearn(["p1"]).verify(method.checkpoint_path)
    saved = torch.load(method.checkpoint_path)
    assert saved["state_dict"].keys() == model.state_dict().keys() - {left_out}.intersection(["layers.0.bias"])
    assert saved["lightning_unlearn"]["buffers"].keys() == {"unsaved"}


def test_a_claim_is_rounded_to_its_target_and_never_understated():
    parameters = {"bound": "certified_removal", "budget": 0.268051123, "noise_scale": 1.0}  # ε = 1 − 9e-10
    trainer, _ = fitted(method := Stub(parameters=parameters, delta=1e-5, epsilon=1.0))
    assert trainer.unlearn(["p1"]).epsilon == 1.0
    for row, target in (("p2", 2.0), ("p3", None)):
        method.outcome["epsilon"] = target
        assert 1 - 1e-8 < trainer.unlearn([row]).epsilon < 1
    for outcome, message in [({"epsilon": 1 - 1e-8}, "run supports"), ({"parameters": {"bound": "exact"}}, "claims")]:
        method.outcome |= {"epsilon": 1.0} | outcome
        with refused(message):
            trainer.unlearn(["p4"])


def test_adoption_counts_the_rows_of_a_manifest_and_says_what_it_takes_on_trust():
    manifest, rows = ["p0", "p1", "p2", "p3"], people(1, 1, 2, 2, 2, 3, 7)
    certificate = unlearn(Stub(), ["p0", "p1"], Small(), train_dataloaders=rows, trained_ids=manifest)
    assert counts(certificate) == (3, 4) and history().facts.adopted
    assert assumes(certificate, "trained without this library") and assumes(certificate, "`trained_ids` lists")


def test_adoption_without_a_manifest_assumes_the_data_and_holds_positions_to_their_rows():
    certificate = unlearn(Stub(ids=None), [1], model := Small())
    assert counts(certificate) == (1, 5) and assumes(certificate, "given at adoption")
    assert not assumes(certificate, "same order")
    with refused("other rows there"):
        unlearn(Stub(ids=None), [2], model, train_dataloaders=people(5, 4, 3, 2, 1, 0))
    assert assumes(unlearn(Stub(ids=None), [2], model), "same order")


def test_of_two_processes_that_adopt_into_one_folder_the_second_is_refused():
    class Slow(Stub):
        def check(self, run):
            unlearn(Stub(), ["p2"], Small())

    with refused("just started a ledger"):
        unlearn(Slow(), ["p1"], Small())
    assert history().forgotten.tolist() == [b"p2"]


def test_a_forget_set_from_another_copy_of_the_data_is_assumed_to_keep_its_order():
    trainer, _ = fitted(Stub(ids=None), data=(data := people()))
    assert not assumes(trainer.unlearn(Subset(data.dataset, [0])), "same order")
    assert assumes(trainer.unlearn(Subset(People(range(6)), [1])), "same order")
    assert assumes(trainer.unlearn(loader(Subset(People(range(6)), [2]))), "same order")


@pytest.mark.filterwarnings("ignore:UNLEARNING WOULD BE REFUSED")
def test_without_ids_each_name_counts_as_a_row_and_is_not_checked():
    trainer, _ = fitted(method := Stub(), data=loader(Flow()))
    first = trainer.unlearn(["p0", "p1"], retain=loader(Flow()))
    second = trainer.unlearn(["p1", "p2"], retain=people(3, 4, 5))
    assert (method.removed, counts(first), counts(second)) == ([["p0", "p1"], ["p2"]], (2, None), (3, 3))
    assert assumes(first, "ids were not checked") and assumes(first, "given as `retain`")


def test_a_model_that_is_adopted_without_its_data_has_no_known_rows():
    certificate = trainer_for(Blind()).unlearn(["p1"], model=Small())
    assert counts(certificate) == (1, None) and assumes(certificate, "ids were not checked")


def test_rows_that_a_request_trains_on_can_be_forgotten_later():
    model = Small()
    record = unlearn(Rowless(), people(7), model)
    assert (record.forgets_rows, counts(record)) == (False, (0, 7))
    assert counts(unlearn(Stub(), ["p7"], model)) == (1, 6)
    unlearn(Rowless(), people(8), model)
    with refused("says nothing about rows"):
        unlearn(Stub(), ["p7"], model)
    assert counts(unlearn(Stub(), ["p8"], model)) == (2, 6)


def test_figures_from_a_set_up_hook_are_assumed_to_carry_nothing():
    class Weighted(Small):
        def on_train_start(self):
            self.prior = torch.ones(3)

    assert assumes(fitted(Stub(), Weighted())[0].unlearn(["p1"]), "(prior) carry nothing")


def test_the_ledger_knows_weights_in_the_type_that_the_trainer_gives_them():
    model, failing = Small(), Stub()
    failing.fails, twins = "forget", {"p2": copy.deepcopy(model), "p3": copy.deepcopy(model).double()}
    with refused("AssertionError"):
        trainer_for(failing, precision="64-true").unlearn(["p1"], model=model, train_dataloaders=people())
    for row, twin in twins.items():
        unlearn(Stub(), [row], twin).verify(twin)


def test_an_attribute_that_a_request_trains_is_not_taken_on_trust_from_an_adopted_model():
    class Training(Stub):
        def forget(self, run, plan):
            run.model.scale += 1
            return super().forget(run, plan)

    model = Small()
    model.scale = 0.5
    with refused("No ledger"):
        unlearn(Retrain(), [1], model)
    assert assumes(unlearn(Training(), ["p1"], model), "(scale) carry nothing")


def test_adoption_warns_that_positions_count_in_a_wrapper():
    class Wrapper(Dataset):
        def __init__(self):
            self.part = Subset(People(), range(6, 12))

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.part[index]

    with pytest.warns(UserWarning, match="not in the full set of 48"):
        unlearn(Stub(ids=None), [1], Small(), train_dataloaders=loader(Wrapper()))


def test_a_certificate_names_a_ticket_only_if_it_serves_nothing_else():
    trainer, _ = fitted(Stub(), data=people(*range(8)))
    for queued, forget, named in (([0], [], "T-0"), ([1, 2], [], None), ([3], ["p4"], None)):
        for row in queued:
            RequestQueue(LINEAGE).add([f"p{row}"], request_id=f"T-{row}")
        certificate = trainer.unlearn(forget)
        assert certificate.request_id == named and not tickets.unmarked(LINEAGE)
    assert counts(certificate) == (5, 3)
    with refused("used already"):
        trainer.unlearn(["p5"], request_id="T-0")


def test_ids_of_the_users_own_end_the_tracking_of_positions_for_good():
    trainer, _ = fitted(method := Stub(ids=None))
    certificate = trainer.unlearn(iter([1, "own"]), retain=[people(2), people(3)])
    assert method.removed == [["1", "own"]] and assumes(certificate, "ids were not checked")
    assert (history().facts.tracked, history().facts.scheme) == (False, None)


def test_adoption_assumes_that_several_loaders_share_no_row_and_a_metric_keeps_nothing():
    class Measuring(Stub):
        def forget(self, run, plan):
            run.model.total.update(5)
            return super().forget(run, plan)

    model = Small()
    model.total = SumMetric()
    certificate = unlearn(Measuring(ids=None), [1], model, train_dataloaders=[people(0, 1), people(2, 3)])
    assert assumes(certificate, "no row is in two") and model.total.sum_value == 0


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


class OwnName:
    def __iter__(self):
        return iter([f"p{2 + rank()}"])


class OwnRow(People):
    names = property(lambda self: list(OwnName()), lambda self, names: None)


def test_ranks_must_agree_on_the_request_the_rows_and_the_certified_weights():
    class Drifting(Small):
        def setup(self, stage):
            self.unsaved += rank()

        def on_load_checkpoint(self, checkpoint):
            Path(f"loaded on {rank()}").touch()

    class Uneven(Stub):
        def forget(self, run, plan):
            outcome = super().forget(run, plan)
            run.model.unsaved += rank()
            return outcome

    def on_two_ranks(method, forget, **arguments):
        trainer = trainer_for(method, strategy="ddp_fork", devices=2)
        return trainer.unlearn(forget, model=model, train_dataloaders=people(), **arguments)

    certificate = unlearn(Stub(), ["p1"], model := Drifting())
    assert on_two_ranks(Stub(), ["p1"]) == certificate and Path("loaded on 1").exists()
    with refused("different requests"):
        on_two_ranks(Stub(), OwnName())
    with refused("hold different rows"):
        on_two_ranks(Counting(), ["p0"], retain=loader(OwnRow([2])))
    with refused("different weights"):
        on_two_ranks(Uneven(), ["p0"])
    assert counts(on_two_ranks(Stub(), ["p0"], retain=loader(OwnRow([2])))) == (2, 2)
