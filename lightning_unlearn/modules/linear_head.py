"""The part of a `LinearProbe` that sees the data."""

from enum import IntEnum

import torch
from torch import Tensor, nn


class Form(IntEnum):
    """How a head turns a unit row x into an output for each row w of its weights."""

    LINEAR = 0  # w · x
    REGRESSION = 1  # w · x, times the factor by which x was shrunk
    GAUSSIAN = 2  # the log-density of x under N(w, spread²), plus a log-prior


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
        form = int(self.form)
        if form == Form.GAUSSIAN:  # in float64, since a narrow spread makes the three terms cancel
            means, spread = self.weight.double(), self.spread.double()
            weighted = means / spread.square()
            distances = rows.square() @ spread.pow(-2).T - 2 * rows @ weighted.T + (means * weighted).sum(dim=1)
            return (self.log_prior - spread.log().sum(dim=1) - distances / 2).to(self.weight.dtype)
        outputs = rows.to(self.weight.dtype) @ self.weight.T
        return outputs * stretch.to(outputs.dtype) if form == Form.REGRESSION else outputs
