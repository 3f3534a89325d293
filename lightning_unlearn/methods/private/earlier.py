"""Steps that release 0.1 took. It put noise on padding rows, and probed the rows' independence only without noise."""

from contextlib import ExitStack

from lightning_unlearn._lightning import host
from lightning_unlearn._lightning.inner import run_bare_steps
from lightning_unlearn.data.rows import Rows
from lightning_unlearn.engine.checks import method_of
from lightning_unlearn.engine.modes import training_mode
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import rows_of
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.constants import constant_entries
from lightning_unlearn.methods.private.chain import Chain
from lightning_unlearn.methods.private.poisson import PoissonLoader, PoissonSampler
from lightning_unlearn.methods.private.row_gradients import RowGradients
from lightning_unlearn.methods.private.row_probe import Probe
from lightning_unlearn.store.state import Snapshot


def why_unsound(run: Run, chain: Chain) -> str | None:
    """Probe the module of such steps with noise on all its weights, once, and return any refusal."""
    if chain.probed or not chain.earlier or (run.rows is None and not constant_entries(run.model)):
        return None
    model, problems = run.model, list[str]()

    def probe() -> None:
        gradients = RowGradients(model)
        try:
            Probe(model.trainer, model, rows, gradients).check_with_noise(constants={})
        except UnlearningError as error:
            problems.append(str(error))
        finally:
            gradients.remove()

    with ExitStack() as stack:
        rows = run.rows or _given_rows(run, stack)
        stack.callback(Snapshot(model).restore)
        stack.enter_context(training_mode(run, ()))
        one = PoissonLoader(rows, PoissonSampler(rows=1, rate=1.0, steps=1, key=b""))  # a loop needs a batch to start
        stack.callback(one.rest)
        run_bare_steps(run.trainer, model, run.lineage.scratch, one, lr=0.0, on_start=probe)
    problem = next((found[0] for found in run.ranks.gather(problems) if found), None)
    chain.probed = problem is None
    return problem


def _given_rows(run: Run, stack: ExitStack) -> Rows:
    sources = host.Sources.of(run.trainer)
    sources.model = run.model
    stack.enter_context(host.staged(run.trainer, run.model, sources, with_data=True))
    rows = run.ranks.together(lambda: rows_of(sources.train_loader(), method_of(run.trainer).ids))
    if rows is None or not len(rows := rows.without(run.forgotten)):
        raise UnlearningError(
            "Release 0.1 trained this model, and put noise on its embedding's padding row. The bound still holds if "
            "padding does not change a row's gradient. To have that tested, pass `train_dataloaders=` or `datamodule=` "
            "once, as you did to `fit`."
        )
    return rows
