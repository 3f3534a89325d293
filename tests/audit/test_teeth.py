"""On real digits. The audits are seeded, and α is small where a method's own noise is not."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_unlearn as lu
from benchmarks.audit_subjects import BROKEN, SHIPPED, no_noise
from lightning_unlearn.audit import Claimed, audit, games
from lightning_unlearn.audit.examples import EXAMPLES
from tests.audit.subjects import do_nothing, head, tiny
from tests.contract.cases import CASES
from tests.support import Net, People


def run(row):
    with row.fault():
        return audit(**row.arguments(), shadows=0, alpha=1e-3, seed=0, progress=False)


def test_every_row_method_has_an_example():
    assert set(EXAMPLES) == {case.method().name for case in CASES.values()}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_no_shipped_method_is_refuted_and_its_control_is_caught(name):
    report = run(SHIPPED[name])
    assert report.verdict == "not refuted"
    assert report.epsilon == report.certificate.epsilon
    assert report.games["one_run"].plain_control == (name in ("PrivateTraining", "Langevin"))
    assert (report.noise is None) == (report.certificate.kind == "exact")


@pytest.mark.parametrize(
    "name",
    [
        "Doing nothing",
        "Fine-tuning, 3 epochs",
        "Retrain from a stale checkpoint",
        "PrivateTraining, no noise",
        "NoisyFinetune, zero anchor, no recovery, no noise",
    ],
)
def test_broken_methods_are_refuted(name):
    report = run(BROKEN[name])
    assert report.verdict == "refuted"
    assert report.lower_bound > report.epsilon + 2


@pytest.mark.slow
def test_many_runs_catch_missing_noise():
    options = {"runs": 20, "reference": "fit", "method": lu.DescentToDelete(epsilon=1, delta=1e-5, weight_decay=0.01)}
    with no_noise():
        report = head(**options)
    assert report.verdict == "refuted"
    assert report.games["many_runs"].refutes
    assert report.games["many_runs"].attack.bound == pytest.approx(1.407, abs=1e-3)  # 40 of 40, at half of α


@pytest.mark.parametrize("reference", ["decoy", "fit"])
@pytest.mark.slow
def test_many_runs_cannot_tell_an_exact_method_from_its_reference(reference):
    game = head("NearestCentroid", runs=8, reference=reference).games["many_runs"]
    assert (game.attack.correct, game.attack.bound) == (8, 0)
    assert game.control.correct == 16
    assert game.has_power


def test_a_given_reference_trains_on_the_retained_rows():
    sizes = []
    report = tiny(runs=1, reference=lambda model, loader: sizes.append(len(loader.dataset)))
    assert sizes == [report.settings["retained"]] * (1 + games.tuning_runs(1))


def test_the_comparison_separates_the_three_models():
    comparison = head(shadows=4).comparison
    original, unlearned, retrained = comparison.models.values()
    assert original.forgotten_accuracy > unlearned.forgotten_accuracy == retrained.forgotten_accuracy
    assert original.attacks["likelihood_ratio"].auc > 0.8 > original.attacks["loss"].auc > 0.6
    assert unlearned.attacks["loss"].auc == pytest.approx(retrained.attacks["loss"].auc, abs=1e-3)
    assert unlearned.attacks["likelihood_ratio"].auc == pytest.approx(0.5, abs=0.12)


def test_two_models_give_away_what_an_exact_method_removed():
    report = head("NearestCentroid", shadows=4)
    game, models = report.games["one_run"], report.comparison.models
    assert game.attack.bound == 0
    assert game.together.bound > 10
    assert report.comparison.withdrawal_auc > 0.7
    assert report.comparison.differencing["loss"].auc > models["original"].attacks["loss"].auc + 0.1


def test_an_audit_that_misses_its_control_is_inconclusive():
    report = tiny(method=Claimed(do_nothing))
    assert report.verdict == "inconclusive"
    assert "says nothing" in " ".join(str(report).split())


@pytest.mark.slow
def test_a_method_is_held_to_its_own_claim():
    reports = [head(method=Claimed(do_nothing, epsilon)) for epsilon in (1, 1000, None)]
    assert [report.verdict for report in reports] == ["refuted", "inconclusive", "no claim"]
    assert len({report.lower_bound for report in reports}) == 1


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize(("failures", "verdict"), [(1, "not refuted"), (3, "refuted")])
def test_a_narrow_refutation_stands_only_if_it_repeats(failures, verdict):
    class Table(Net):
        """Knows its training rows by heart, until a request wipes them."""

        def training_step(self, batch, batch_idx):
            self.rows = batch

        def forward(self, inputs):
            return (torch.cdist(inputs, self.rows[0]) < 0.01).float() @ F.one_hot(self.rows[1], 3).float() * 5

    requests = []

    def wipe(model, retain, forget):
        requests.append(forget)
        if len(requests) > failures:
            model.rows = next(iter(retain))

    train = DataLoader(People(range(24)), batch_size=40)
    report = tiny(method=Claimed(wipe), model=Table, train=train, canaries=10)  # ten of ten is a narrow win
    assert (report.verdict, len(requests)) == (verdict, 3)
    assert report.games["one_run"].other_try.correct == 10
    assert "stronger of two tries" in str(report)
