"""A request's checks, run during `fit`. By the day of a request, the training is paid for and a deadline runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from lightning.pytorch.utilities import rank_zero_warn

from lightning_unlearn._lightning.callbacks import callbacks_of
from lightning_unlearn.engine.algorithm import Training
from lightning_unlearn.engine.checks import check_callbacks
from lightning_unlearn.engine.needs import Needs
from lightning_unlearn.engine.run import Run
from lightning_unlearn.engine.training_data import why_underived
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.seeding import seeded
from lightning_unlearn.store.state import Digests

HEADLINE = "UNLEARNING WOULD BE REFUSED after this fit, as things stand."


class Rehearsal:
    """Warns once of each refusal. They all leave a remedy at the request; what leaves none is an error at `fit`."""

    def __init__(self, run: Run, needs: Needs) -> None:
        self.run, self.needs = run, needs
        self.said: set[str] = set()

    def hold(self, training: Training, digests: Digests, learnt: list[str]) -> None:
        """On rank 0, before the first step and after the last. `learnt` are the attributes that a request resets."""
        stand_in = replace(self.run, before=digests, reset=learnt, assumptions=[])
        with seeded(0, stand_in.device):  # the training must draw what it would have drawn without this
            problems = [_failure(check) for check in self._checks(stand_in, training)]
        for problem in problems:
            if problem and problem not in self.said:
                self.said.add(problem)
                rank_zero_warn(f"{HEADLINE} {problem}")

    def _checks(self, run: Run, training: Training) -> Iterator[Callable[[], object]]:
        users = [c for c in callbacks_of(run.trainer) if not type(c).__module__.startswith("lightning_unlearn.")]
        yield partial(check_callbacks, users, run.model)
        if self.needs.reads_retained:
            yield partial(_check_retained, run)
        yield from training.request_checks(run)


def _check_retained(run: Run) -> None:
    if problem := why_underived(run, run.opaque, run.rows):
        raise UnlearningError(problem)


def _failure(check: Callable[[], object]) -> str | None:
    try:
        check()
    except UnlearningError as error:
        return str(error)
    except Exception as error:  # such as that of the user's own factory
        return f"A check failed with {type(error).__name__}: {error}"
    return None
