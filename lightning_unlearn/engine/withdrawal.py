"""A request to forget rows: which ones go, and which ones stay."""

import os

from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn.data.ids import Roots
from lightning_unlearn.data.rows import dataset_of
from lightning_unlearn.data.samplers import custom_sampler
from lightning_unlearn.data.several import is_several
from lightning_unlearn.engine import positions, training_data
from lightning_unlearn.engine.agreement import agree_on_rows
from lightning_unlearn.engine.forget_ids import forget_ids, listed_ids
from lightning_unlearn.engine.memory import Memory
from lightning_unlearn.engine.queued import check_request_id, new_parts, open_tickets
from lightning_unlearn.engine.scope import Scope
from lightning_unlearn.errors import UnlearningError, first_few
from lightning_unlearn.records.idsets import Ids, contains, name_some, union, without
from lightning_unlearn.records.tickets import Ticket


class Withdrawal(Scope):
    """`forget` names rows."""

    def resolve(self) -> bool:
        run, ranks = self.run, self.run.ranks
        ranks.together(self._allow_own_ids)
        known, queued = self.known, open_tickets(run)
        ids = ranks.together(lambda: self._find_ids(known, queued))
        ranks.on_zero(lambda: check_request_id(run, self.arguments.request_id, ids))
        ranks.agree(
            (training_data.fingerprint(union(part.ids for part in self.new)), self.arguments.request_id),
            "The ranks got different requests. Pass the same `forget` on every rank: seed any random choice.",
        )
        if queued:  # or a refusal would speak of rows that the caller has not named
            rank_zero_info(f"This request takes in the open tickets {first_few([t.request_id for t in queued])}.")
        if not len(run.removed):
            return False
        ranks.together(lambda: self._check_order(known))
        if self.needs.reads_retained:
            served, _ = training_data.pooled(ranks, self.rows)
            ranks.together(lambda: self._retain(known, served))
            run.pooled_rows = int(training_data.pooled(ranks, run.rows)[1].sum()) if ranks.size > 1 else None
        run.assumptions += agree_on_rows(run, self.needs, self.method.ids)
        return True

    def _allow_own_ids(self) -> None:
        """In release 0.1 several loaders or a custom sampler gave no ids, so with `retain=` a request gave any."""
        history, arguments = self.run.history, self.arguments
        facts, forget = history.facts, arguments.forget
        by_place = facts.tracked and facts.scheme is not None and facts.scheme.positions
        custom = any(custom_sampler(loader) is not None for loader in (self.loader, arguments.retain))
        unlisted = arguments.retain is not None and (custom or is_several(arguments.retain))
        if not (by_place and unlisted) or len(history.forgotten) or len(history.pending):
            return
        if isinstance(forget, DataLoader | Dataset):
            return
        if not isinstance(forget, str | os.PathLike):
            arguments.forget = listed_ids("forget", forget, None)  # it may be an iterator
            if contains(history.trained, arguments.forget).all():
                return
        facts.tracked, facts.scheme, self.rows, self.untracks = False, None, None, True

    def _find_ids(self, known: Roots | None, queued: list[Ticket]) -> Ids:
        """Set what the run removes, and which ids are new to the ledger. Return those that the call itself names."""
        run, history, arguments = self.run, self.run.history, self.arguments
        tracked = history.facts.tracked
        if arguments.trained_ids is not None and not self.adopting:
            manifest = listed_ids("trained_ids", arguments.trained_ids, history.facts.scheme)
            if len(extra := without(manifest, history.trained)):
                raise UnlearningError(
                    f"This model has a ledger already, which lacks {name_some(extra)} of `trained_ids`. That argument "
                    "is for adopting a model: leave it out, or check `dirpath`."
                )
        ids = forget_ids(arguments.forget, self.method.ids, history, known)
        if not len(ids) and not len(history.pending) and not self.unswept and not queued:
            raise UnlearningError(
                "The request is empty, and none is queued or unfinished. Pass at least one row to forget."
            )
        unknown = without(ids, history.trained) if tracked else ids[:0]
        if len(unknown) and arguments.missing == "error":
            erased = " If they were erased already, pass the old manifest as `trained_ids`." * self.adopting
            raise UnlearningError(
                f"By its ledger, the model was never trained on {len(unknown):,} of these {len(ids):,} ids: "
                f"{name_some(unknown)}.{erased} Check the request, or pass `missing='ignore'` (on the command line, "
                "`--missing ignore`) to go on and keep them out of later training."
            )
        self.new = new_parts(history, queued, ids, arguments.request_id)
        due = union([history.pending, *(part.ids for part in self.new)])
        run.forgotten = union([history.forgotten, due])
        run.removed = due[contains(history.trained, due)] if tracked else due
        if tracked and len(run.removed) and history.count_rows(run.forgotten) == history.counts.sum():
            raise UnlearningError("This request would leave no rows, and so no model. Delete the model instead.")
        if not tracked:
            run.assumptions.append("The model was trained on rows without ids, so the request's ids were not checked.")
        if queued and arguments.request_id is None:  # each of several tickets has a receipt, which names no other
            self.request_id = queued[0].request_id if len(queued) == 1 and not len(ids) else None
        return ids

    def _check_order(self, known: Roots | None) -> None:
        run, memory, forget = self.run, Memory.of(self.run.trainer), self.arguments.forget
        if self.adopting:
            memory.roots, facts = known, run.history.facts
            if known is not None and facts.scheme is not None and facts.scheme.positions:
                facts.marks = positions.mark(known, without(run.history.trained, run.forgotten), self.loader)
        if known is not None and positions.swapped(run.history, memory.roots, known):
            raise positions.other_rows()
        if known is not None and not positions.in_known_order(run.history, memory.roots, known):
            same_size = run.history.facts.scheme is not None and run.history.facts.scheme.length == len(known)
            if same_size and positions.reordered(run.history, known, run.forgotten, memory.roots, self.loader):
                raise positions.other_rows()
            run.assumptions.append(positions.SAME_ORDER)
        dataset = forget if isinstance(forget, Dataset) else dataset_of(forget)
        if dataset is not None and not positions.in_known_order(run.history, memory.roots, Roots.of(dataset)):
            run.assumptions.append(positions.SAME_ORDER)

    def _retain(self, known: Roots | None, served: Ids) -> None:
        run, ids = self.run, self.method.ids
        if self.arguments.retain is None:
            training_data.retain_from_fit(run, self.loader, self.rows, served, ids)
        else:
            training_data.retain_as_given(run, self.arguments.retain, ids, known)
        run.validation = training_data.validation_without(run, self.arguments.sources.val_loaders, ids, known)
