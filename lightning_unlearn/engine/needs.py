"""What a method demands of the data, the Trainer and the engine, apart from what it computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, Flag, auto

from torch import Tensor
from torch.optim import Optimizer

from lightning_unlearn.data.sources import Ability


class Loop(Enum):
    """Who takes the steps of a `fit`."""

    LIGHTNING = auto()
    UNSYNCED = auto()  # Lightning, but the model is not wrapped for DDP, and the method syncs the gradients
    OWN = auto()  # `Training.train`. The fit's rows are recorded with the state that it gives to `run.save_state`


class Additions(Enum):
    """Which rows a later `fit` may bring that no earlier one saw."""

    ANY = auto()
    UNDER_KNOWN_IDS = auto()
    NONE = auto()


class Liberty(Flag):
    """What a Trainer or a module may do, unless the method forbids it."""

    NONE = 0
    MANUAL_OPTIMIZATION = auto()
    LOSS_SCALING = auto()
    VARYING_ACCUMULATION = auto()
    TUNING = auto()  # Lightning's finders of a learning rate or a batch size, which read the rows
    ACTING_CALLBACKS = auto()  # Lightning's own that prune, freeze, average or accumulate


@dataclass(frozen=True, kw_only=True)
class Needs:
    """A method's demands. `admission.admit` holds every `fit` to them.

    Attributes:
        rows: What the training data must be able to do.
        streams: It reads a `Stream` itself, although that lacks the abilities in `rows`.
        additions: The new rows that its guarantee covers.
        forbids: What its guarantee or its loop cannot bear.
        prepared: It must be there during `fit`, owns `lineage.state`, and refuses any other method's lineage.
        loop: Who takes the steps.
        fits_from_state: With `Loop.OWN`, a fit's result comes from its rows and the stored state alone: not from the
            weights in hand, nor from a file that a request lists as a leftover. `certify` rests on that.
        withholds: With `Loop.OWN`, a fit leaves `run.forgotten` out of its result even where its state holds those
            rows, as it does while their ticket is open. Without this, such a fit is refused.
        optimizer: From the parameters to an optimizer that replaces the module's own during `fit`.
        shared_folder: Every rank writes to the lineage's folder.
        reads_retained: A request needs the retained rows.
        reads_weights: A request starts from the weights in hand, so the ledger must know them.
        forgets_rows: If not, a request is data to work on, found in `run.rows` or `run.opaque`, and no id is
            withdrawn. Such a method reads no retained rows.
    """

    rows: Ability = Ability.NONE
    streams: bool = False
    additions: Additions = Additions.ANY
    forbids: Liberty = Liberty.NONE
    prepared: bool = False
    loop: Loop = Loop.LIGHTNING
    fits_from_state: bool = False
    withholds: bool = False
    optimizer: Callable[[Iterable[Tensor]], Optimizer] | None = None
    shared_folder: bool = False
    reads_retained: bool = True
    reads_weights: bool = True
    forgets_rows: bool = True
