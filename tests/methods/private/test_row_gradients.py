import pickle
from functools import partial

import pytest
import torch
from opacus.layers import DPLSTM, DPMultiheadAttention
from torch import nn
from torch.nn import functional as F

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.private.row_checks import check_layers, check_rows_apart
from lightning_unlearn.methods.private.row_gradients import Outer, RowGradients, add_clipped_

LABELS = torch.arange(8) % 3


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, inputs):
        return self.function(self.layers, inputs)


class Scale(nn.Module):  # Opacus has no rule for it
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, inputs):
        return inputs * self.gain


def residual(layers, inputs):
    hidden = layers.norm(layers.conv(inputs))
    hidden += inputs
    return layers.out(hidden.relu_().mean(2))


def tied():
    model = Net(
        lambda m, tokens: m.out(m.mix(m.mix(m.embed(tokens)).relu_())).mean(1),
        embed=nn.Embedding(5, 6),
        mix=nn.Linear(6, 6),
        out=nn.Linear(6, 5),
    )
    model.layers.out.weight = model.layers.embed.weight
    return model


def floats(*shape):
    return torch.randn(8, *shape, generator=torch.Generator().manual_seed(0))


MODELS = {
    "in place": lambda: (
        Net(residual, conv=nn.Conv1d(4, 4, 3, padding=1), norm=nn.GroupNorm(2, 4), out=nn.Linear(4, 3)),
        floats(4, 5),
    ),
    "channels last": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 3, 3), nn.Flatten()).to(memory_format=torch.channels_last),
        floats(2, 4, 4),
    ),
    "tied and reused": lambda: (tied(), torch.randint(5, (8, 7))),
    "custom layer, in eval mode": lambda: (nn.Sequential(Scale(), nn.LayerNorm(6), nn.Linear(6, 3)).eval(), floats(6)),
    "unused": lambda: (Net(lambda m, x: m.out(x), out=nn.Linear(6, 3), idle=nn.Linear(2, 2)), floats(6)),
    "recurrent": lambda: (Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=DPLSTM(4, 3, batch_first=True)), floats(5, 4)),
    "attention": lambda: (
        Net(lambda m, x: m.mix(x, x, x)[0].mean(1), mix=DPMultiheadAttention(4, 2, batch_first=True)),
        floats(5, 4),
    ),
}


def check(model, inputs, loss=F.cross_entropy):
    def batch_loss(places, seed):
        torch.manual_seed(seed)
        return loss(model(inputs[places]), LABELS[places])

    check_layers(model)
    check_rows_apart(model, RowGradients(model), batch_loss, len(inputs), 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_clipped_sum_equals_that_of_one_backward_pass_for_each_row(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    parameters, rows = list(model.parameters()), []
    for row in range(8):
        loss = F.cross_entropy(model(inputs[[row]]), LABELS[[row]])
        rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters, materialize_grads=True)]))
    norms = torch.stack(rows).norm(dim=1)
    clip = float(norms.median())
    expected = (clip / norms).clamp(max=1) @ torch.stack(rows)

    gradients, totals = RowGradients(model), [torch.zeros(parameter.shape) for parameter in parameters]
    gradients.expect(8)
    F.cross_entropy(model(inputs), LABELS).backward()
    add_clipped_(totals, gradients.take(), clip, scale=8)
    torch.testing.assert_close(torch.cat([total.flatten() for total in totals]), expected, rtol=0, atol=1e-3 * clip)
    gradients.remove()
    check(model, inputs)


def test_removing_the_hooks_leaves_a_model_that_pickles():
    model = nn.Sequential(Scale(), nn.Linear(6, 3))
    RowGradients(model).remove()
    assert not any(layer._forward_hooks or "ft_compute_sample_grad" in vars(layer) for layer in model)
    assert pickle.dumps(model[1])


@pytest.mark.parametrize("size", [3, 3_000_001])
@pytest.mark.parametrize("value", [0.1, 1e10, 1e30, torch.inf, torch.nan])
def test_no_row_moves_the_sum_past_the_clip(size, value):
    total = torch.zeros(size)
    add_clipped_([total], [torch.full((1, size), value)], clip=0.01, scale=3)
    assert total.double().norm() <= 0.01
    assert total.double().norm() > 0.00999 or not value < 1e19


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize(
    ("left", "right"), [(1.3, 0.7), (1e-24, 1e18), (1e18, 1e18), (0.0, torch.inf), (torch.nan, 1.0)]
)
def test_no_row_of_a_linear_layer_moves_the_sum_past_the_clip(left, right, precision):
    total = torch.zeros(64, 5000)
    torch.set_float32_matmul_precision(precision)
    try:
        add_clipped_([total], [Outer(torch.full((1, 64), left), torch.full((1, 5000), right))], clip=1e-4, scale=3)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert total.double().norm() <= 1e-4
    assert total.double().norm() > 0.999e-4 or left != 1.3


def test_a_broken_row_leaves_the_others_alone():
    total = torch.zeros(2)
    add_clipped_([total], [torch.tensor([[0.3, 0.4], [torch.nan, 1.0]])], clip=1.0, scale=1)
    torch.testing.assert_close(total, torch.tensor([0.3, 0.4]))


def mixup(outputs, labels):
    return F.cross_entropy(0.7 * outputs + 0.3 * outputs.roll(1, 0), labels)


def contrastive(outputs, labels):
    return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


@pytest.mark.parametrize("random", [nn.Identity(), nn.Dropout(0.5), Net(lambda _, x: x + torch.randn_like(x))])
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (F.cross_entropy, None),
        (lambda x, y: F.cross_entropy(x, y, torch.tensor([1.0, 1, 9]), reduction="none").mean(), None),
        (partial(F.cross_entropy, weight=torch.tensor([1.0, 1.0, 1.1])), "other rows"),
        (lambda x, y: nn.CrossEntropyLoss(torch.tensor([1.0, 1, 9]))(x, y % 2), "other rows"),  # a rare class
        (partial(F.cross_entropy, ignore_index=1), "ignore_index"),
        (mixup, "other rows"),
        (contrastive, "other rows"),
        (lambda x, y: F.cross_entropy(x - x.mean(0), y), "other rows"),
        (partial(F.cross_entropy, reduction="sum"), "size of its batch"),
    ],
)
def test_coupled_losses_are_refused_and_random_ones_are_not(random, loss, message):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), random, nn.Linear(16, 3))
    if message is None:
        check(model, floats(6), loss)
    else:
        with pytest.raises(UnlearningError, match=message):
            check(model, floats(6), loss)
    assert model[1].training


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Embedding(6, 3, max_norm=1.0), "max_norm"),
        (nn.Linear(6, 3).bfloat16(), "float32"),
        (nn.Linear(6, 3).requires_grad_(False), "no trainable"),
        (Net(lambda m, x: F.linear(x, m.out.weight), out=nn.Linear(6, 3)), "do not add up"),
        (Net(lambda m, x: m.out(x.repeat(2, 1))[: len(x)], out=nn.Linear(6, 3)), "first dimension"),
    ],
)
def test_models_that_one_pass_cannot_clip_are_found(model, message):
    with pytest.raises(UnlearningError, match=message):
        check(model, floats(6))
