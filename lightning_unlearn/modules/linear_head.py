"""The part of a `LinearProbe` that sees the data."""

from enum import IntFlag

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.mechanisms.clipping import working_device


class Form(IntFlag):
    """How a head turns a unit row x into an output for each row w of its weights."""

    LINEAR = 0  # w · x
    REGRESSION = 1  # w · x, times the factor by which x was shrunk
    GAUSSIAN = 2  # the log-density of x under N(w, spread²), plus a log-prior
    SCORES = 4  # a least-squares fit to ±1, and no logit. `log_prior` and the last column of `spread` calibrate it
    MULTILABEL = 8  # each output is a label of its own
    CENTRED = 16  # x is the raw features less the means that `spread` holds, and a 1


class LinearHead(nn.Module):
    """One weight row for each output. The last column meets the rows' bias entry.

    Its tensors have the same shapes under every method, so any checkpoint loads into a new probe.
    """

    form: Tensor
    spread: Tensor
    log_prior: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, width))
        self.register_buffer("form", torch.empty((), dtype=torch.int64))
        self.register_buffer("spread", torch.empty(outputs, width))
        self.register_buffer("log_prior", torch.empty(outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to a head that has seen nothing."""
        self.assign(torch.zeros(()))

    @torch.no_grad()
    def assign(
        self, weight: Tensor, form: Form = Form.LINEAR, spread: Tensor | None = None, log_prior: Tensor | None = None
    ) -> None:
        """Replace everything that the head holds."""
        self.weight.copy_(weight)
        self.form.fill_(form)
        self.spread.copy_(torch.ones(()) if spread is None else spread)
        self.log_prior.copy_(torch.zeros(()) if log_prior is None else log_prior)

    def forward(self, rows: Tensor, stretch: Tensor) -> Tensor:
        """From float64 rows, which are on the host if the head's device has no such type."""
        form = int(self.form)
        if form & Form.CENTRED:
            centred = rows - functional.pad(_wide(self.spread[0, :-1]), (0, 1))
            return self._narrow(centred @ _wide(self.weight).T)
        if form & Form.GAUSSIAN:  # in float64, since a narrow spread makes the three terms cancel
            means, spread = _wide(self.weight), _wide(self.spread)
            weighted = means / spread.square()
            distances = rows.square() @ spread.pow(-2).T - 2 * rows @ weighted.T + (means * weighted).sum(dim=1)
            return self._narrow(_wide(self.log_prior) - spread.log().sum(dim=1) - distances / 2)
        outputs = self._narrow(rows) @ self.weight.T
        return outputs * stretch.to(outputs.dtype).to(outputs.device) if form & Form.REGRESSION else outputs

    def probabilities(self, outputs: Tensor) -> Tensor:
        """From `forward`'s result to probabilities of the same shape."""
        form = int(self.form)
        if form & Form.REGRESSION:
            raise UnlearningError("This head was fitted on real targets, so it has no probabilities. Call the probe.")
        apart = form & Form.MULTILABEL or outputs.shape[1] == 1
        logits = _wide(outputs)
        if form & Form.SCORES:
            if not apart:  # the targets have this mean in every row
                logits = logits - logits.mean(dim=1, keepdim=True) + (2 / logits.shape[1] - 1)
            logits = self._log_weight(logits) - (self._log_weight(-logits) if apart else 0)
        return self._narrow(logits.sigmoid() if apart else logits.softmax(dim=1))

    def _log_weight(self, scores: Tensor) -> Tensor:
        """Least squares estimates a probability, but blurs it and lets it fall below zero. This undoes both."""
        softness, sharpness = _wide(self.log_prior).clamp_min(1e-4), _wide(self.spread[:, -1])
        steps = (scores + 1) / (2 * softness)
        return sharpness * torch.where(steps < -30, steps, functional.softplus(steps).log())

    def _narrow(self, values: Tensor) -> Tensor:
        return values.to(self.weight.dtype).to(self.weight.device)


def _wide(values: Tensor) -> Tensor:
    return values.to(working_device(values.device)).double()
