"""Programs that were written against release 0.1."""

import importlib
import inspect
import pickle

import pytest
from jsonargparse import ArgumentParser

import lightning_unlearn as lu
from lightning_unlearn.engine.run import Outcome
from lightning_unlearn.records.ledger import Ledger
from tests.contract.cases import BUDGET, CASES
from tests.support import Net, People, fitted, loader, same_bits, state_of, trainer_for

MODULES = """
_lightning _lightning.callbacks _lightning.checkpoint_io _lightning.descent _lightning.fit_loop _lightning.host
_lightning.inner _lightning.loader_patches _lightning.probes _lightning.shadows accounting accounting.accountant
accounting.bounds accounting.bounds.certified_removal accounting.bounds.convex_langevin
accounting.bounds.declared_langevin accounting.bounds.descent_steps accounting.bounds.empirical
accounting.bounds.exact accounting.bounds.gradient_clipping accounting.bounds.newton_step
accounting.bounds.sampled_gaussian accounting.bounds.tolerance accounting.gaussian accounting.iterations
accounting.langevin accounting.losses accounting.plans accounting.privacy_losses accounting.sampled
accounting.schedule accounting.search accounting.sharding accounting.stretches audit audit.attacks audit.bounds
audit.comparison audit.examples audit.figures audit.findings audit.games audit.page audit.plan audit.report
audit.rows audit.subject audit.wording cli cli.audit cli.configured cli.demo cli.fit cli.history cli.plan
cli.plan_plot cli.unlearn cli.verify data data.batches data.collating data.ids data.poisson data.request_files
data.request_tables data.rows data.seeded data.shards engine engine.anchored engine.anchors engine.callback
engine.chain_store engine.chain_walk engine.checks engine.commit engine.coverage engine.descent_method
engine.feature_pass engine.feature_task engine.fitting engine.forget_ids engine.head_method engine.head_store
engine.head_task engine.locate engine.memory engine.method engine.noisy_steps engine.positions engine.private_checks
engine.private_method engine.private_steps engine.ranks engine.request engine.row_probe engine.rowless engine.run
engine.sample engine.scrub engine.snapshot engine.solved_head engine.stage_recipe engine.stage_replay
engine.stage_trainer engine.stamping engine.summed_head engine.trainer engine.training engine.training_data
engine.workers errors mechanisms mechanisms.chacha mechanisms.clipping mechanisms.curvature mechanisms.fixed_point
mechanisms.noise mechanisms.noisy_descent mechanisms.objectives mechanisms.private_gradient mechanisms.row_checks
mechanisms.row_gradients mechanisms.scores mechanisms.sensitivity mechanisms.solvers mechanisms.summaries
mechanisms.ziggurat methods methods.certified_removal methods.descent_to_delete methods.ferrari methods.langevin
methods.langevin_convex methods.langevin_network methods.langevin_options methods.naive_bayes
methods.nearest_centroid methods.newton methods.noisy_finetune methods.private_training methods.retrain methods.ridge
methods.sisa modules modules.batches modules.linear_head modules.linear_probe modules.sharded modules.unlearnable
records records.certificate records.chain records.files records.history records.idsets records.ledger records.lineage
store store.backbones store.checkpoints store.features store.row_index store.stages store.tensors
""".split()  # noqa: SIM905
HOMES = {
    "CertifiedRemoval": "certified_removal",
    "DescentToDelete": "descent_to_delete",
    "Ferrari": "ferrari",
    "Langevin": "langevin",
    "NaiveBayes": "naive_bayes",
    "NearestCentroid": "nearest_centroid",
    "Newton": "newton",
    "NoisyFinetune": "noisy_finetune",
    "PrivateTraining": "private_training",
    "Retrain": "retrain",
    "Ridge": "ridge",
    "SISA": "sisa",
}


def test_every_released_module_imports():
    for name in MODULES:
        assert importlib.import_module(f"lightning_unlearn.{name}").__doc__
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("lightning_unlearn.engine.nothing")


@pytest.mark.parametrize("name", HOMES)
def test_pickles_and_configs_find_a_class_by_its_released_path(name):
    module, method = f"lightning_unlearn.methods.{HOMES[name]}", getattr(lu, name)
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is method

    parameters = inspect.signature(method).parameters
    assert [*parameters][-3:] == ["dirpath", "ids", "purge_checkpoints"]
    given = {key: value for key, value in (BUDGET | {"mask": [1, 0], "ids": "names"}).items() if key in parameters}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(lu.UnlearningCallback, "method")
    config = parser.parse_object({"method": {"class_path": f"{module}.{name}", "init_args": given}})
    assert parser.instantiate(config).method.ids == "names"


class Hooked(lu.UnlearningCallback):
    """Uses every hook and flag of release 0.1."""

    prepared = True
    accepts_new_rows = False

    def __init__(self, atomic, **options):
        super().__init__(**options)
        self.atomic_fit, self.calls = atomic, []

    def bind(self, model):
        self.own_loop, self.reads_retained = True, False

    def check_fit(self, run):
        self.calls.append(("check_fit", len(run.rows)))

    def begin_fit(self, run):
        self.calls.append(("begin_fit", len(Ledger(run.lineage.folder).history().trained)))

    def train(self, run):
        run.save_state({"rows": len(run.rows)})

    def end_fit(self, run):
        self.calls.append(("end_fit", len(Ledger(run.lineage.folder).history().trained)))

    def check(self, run):
        return run.history.facts.state["rows"], run.rows

    def forget(self, run, plan):
        self.calls.append(("forget", plan))
        return Outcome(parameters={"bound": "exact"}, reference="A model that took no step.")

    def tidy(self, run):
        self.calls.append(("tidy", run.history.requests))


@pytest.mark.parametrize("atomic", [False, True])
def test_a_method_written_against_the_released_hooks_and_flags(atomic):
    trainer, model = fitted(method := Hooked(atomic, dirpath="lineage", ids="names"))
    trainer.unlearn(["p1"]).verify(model)
    assert method.calls == [
        ("check_fit", 48),
        ("begin_fit", 0 if atomic else 48),
        ("end_fit", 48),
        ("forget", (48, None)),
        ("tidy", 1),
    ]
    with pytest.raises(lu.UnlearningError, match="has new ones"):
        trainer_for(Hooked(atomic, ids="names")).fit(model, loader(People(range(50))))
    with pytest.raises(lu.UnlearningError, match="trained without it"):
        trainer_for(Hooked(atomic, dirpath="other")).unlearn([1], model=Net())


@pytest.mark.parametrize("name", ["SISA", "Langevin", "Langevin on a probe", "Newton, one step"])
def test_a_subclass_of_a_shipped_method_may_wrap_the_released_hooks(name):
    case, calls = CASES[name], []

    class Logged(case.method.func):
        def begin_fit(self, run):
            calls.append("begin_fit")
            super().begin_fit(run)

        def forget(self, run, plan):
            calls.append("forget")
            return super().forget(run, plan)

    trainer, model = fitted(method := Logged(**case.method.keywords), case.model())
    certificate = trainer.unlearn([1])
    certificate.verify(model)
    assert (calls, certificate.kind, method.prepared) == (["begin_fit", "forget"], case.kind, True)


@pytest.mark.parametrize("name", ["Newton", "SISA", "PrivateTraining", "Langevin on a probe"])
def test_a_check_of_the_fit_that_skips_its_parents_still_trains(name):
    case = CASES[name]
    own = type("Own", (case.method.func,), {"check_fit": lambda self, run: None})
    untrained = state_of(model := case.model())
    trainer, model = fitted(own(**case.method.keywords), model)
    assert not same_bits(state_of(model), untrained)
    trainer.unlearn([1]).verify(model)


@pytest.mark.parametrize(
    "own", [{"algorithm": "zeros"}, {"needs": ("rows",)}, {"prepare": lambda self, model: model.no}]
)
def test_a_method_may_use_the_newer_hooks_names_for_its_own_ends(own):
    outcome = Outcome(parameters={"bound": "exact"}, reference="A model that took no step.")
    trainer, model = fitted(type("Own", (lu.UnlearningCallback,), {"forget": lambda *_: outcome} | own)())
    trainer.unlearn([1]).verify(model)


@pytest.mark.parametrize("name", ["prepare", "algorithm"])
def test_a_hook_whose_argument_has_another_name_is_called_or_loudly_skipped(name):
    calls = []

    def hook(self, other):
        calls.append(other)
        return getattr(lu.Retrain, name)(self, other)

    with pytest.warns(UserWarning, match=rf"Own\.{name} IS NOT CALLED.*def {name}\(self, "):
        fitted(type("Own", (lu.Retrain,), {name: hook})())
    assert not calls
    fitted(type("Own", (lu.Retrain,), {name: hook, "needs": lu.Retrain.needs})())
    assert len(calls) == 1


def test_overrides_of_a_heads_released_steps_are_called():
    calls = []

    class Solving(lu.Ridge):
        def solve(self, sums, outputs):
            calls.append("solve")
            return super().solve(sums, outputs)

    class Calibrating(lu.Newton):
        def calibrate(self, problem):
            calls.append("calibrate")
            return super().calibrate(problem)

    ridge = Solving()
    del ridge.standardize, ridge.class_weight  # as in a pickle of that release
    for method in (ridge, Calibrating(**CASES["Newton, one step"].method.keywords)):
        trainer, model = fitted(method, CASES["Ridge"].model())
        trainer.unlearn([1]).verify(model)
    assert set(calls) == {"solve", "calibrate"}
