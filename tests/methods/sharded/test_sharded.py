import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.modules.sharded import ShardedModule
from lightning_unlearn.modules.unlearnable import UnlearnableModule
from tests.methods.sharded.common import Member, loader
from tests.support import trainer_for

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
LABELS = (INPUTS[:, 0] > 0).long()


def linear(outputs):
    return lambda: UnlearnableModule(nn.Linear(4, outputs))


def outputs_of(model):
    return torch.stack([member(INPUTS) for member in model.members]).detach()


def validate(model, targets):
    return trainer_for().validate(model, DataLoader(TensorDataset(INPUTS, targets), 5), verbose=False)[0]


def test_probabilities_are_averaged():
    model = ShardedModule(linear(3), 3)
    mean = outputs_of(model).softmax(2).mean(0)
    torch.testing.assert_close(torch.cat(trainer_for().predict(model, DataLoader(INPUTS, batch_size=5))), mean)
    loss, accuracy = functional.nll_loss(mean.log(), LABELS), (mean.argmax(1) == LABELS).float().mean()
    assert validate(model, LABELS) == pytest.approx({"val_loss": loss.item(), "val_acc": accuracy.item()})
    tested = trainer_for().test(model, DataLoader(TensorDataset(INPUTS, LABELS), 12), verbose=False)[0]
    assert tested["test_acc"] == pytest.approx(accuracy.item())


def test_a_single_logit_goes_through_a_sigmoid():
    model = ShardedModule(linear(1), 3)
    mean = outputs_of(model).sigmoid().mean(0)[:, 0]
    loss, accuracy = functional.binary_cross_entropy(mean, LABELS.float()), ((mean > 0.5) == LABELS).float().mean()
    assert validate(model, LABELS.float()) == pytest.approx({"val_loss": loss.item(), "val_acc": accuracy.item()})


def test_a_vote_outweighs_one_confident_member():
    models = [ShardedModule(linear(2), 3, aggregate=aggregate) for aggregate in ("vote", "probabilities")]
    for model in models:
        for member, bias in zip(model.members, ([0.1, 0], [0.1, 0], [0, 9]), strict=True):
            member.model.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.tensor(bias)})
    assert models[0](INPUTS)[0].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert [validate(model, torch.zeros_like(LABELS))["val_acc"] for model in models] == [1, 0]


def test_regression_takes_the_plain_mean():
    model = ShardedModule(linear(1), 3, aggregate="mean")
    error = functional.mse_loss(outputs_of(model).mean(0)[:, 0], INPUTS[:, 1])
    assert validate(model, INPUTS[:, 1]) == pytest.approx({"val_loss": error.item()})


def test_an_aggregate_of_ones_own_may_need_a_loss():
    model = ShardedModule(linear(2), 3, aggregate=lambda outputs: outputs.median(0).values)
    with pytest.raises(UnlearningError, match="Pass `loss=`"):
        validate(model, LABELS)
    model.loss = functional.cross_entropy
    expected = functional.cross_entropy(outputs_of(model).median(0).values, LABELS)
    assert validate(model, LABELS)["val_loss"] == pytest.approx(expected.item())


def test_an_inactive_member_has_no_say():
    model = ShardedModule(linear(3), 3)
    model.active[[0, 2]] = True
    torch.testing.assert_close(model(INPUTS), outputs_of(model)[[0, 2]].softmax(2).mean(0))


def test_the_backbone_runs_once_and_stays_frozen():
    backbone, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []
    backbone.register_forward_hook(lambda *_: calls.append(1))
    model = ShardedModule(
        lambda: UnlearnableModule(nn.Sequential(nn.ReLU(True), nn.Linear(4, 2))), 5, backbone=backbone
    )
    model.train()(INPUTS)
    assert len(calls) == 1
    assert backbone[1].num_batches_tracked == 0
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


def test_a_members_batch_hooks_apply_to_the_ensemble():
    class Normalising(Member):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else batch * 3

    model = ShardedModule(Normalising, 2).eval()
    torch.testing.assert_close(trainer_for().predict(model, DataLoader(INPUTS, batch_size=12))[0], model(INPUTS * 3))


def test_without_sisa_every_member_trains_on_all_rows():
    model = ShardedModule(Member, 3)
    before = [member.net[0].weight.clone() for member in model.members]
    trainer_for(max_epochs=1).fit(model, loader())
    for member, weight in zip(model.members, before, strict=True):
        assert member.seen == 48
        assert not torch.equal(member.net[0].weight, weight)


NETWORK, TABLE = nn.Linear(4, 2), torch.zeros(3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factory": UnlearnableModule(NETWORK)}, "must make a new member"),
        ({"factory": lambda: nn.Linear(4, 2)}, "must return a LightningModule"),
        ({"factory": L.LightningModule}, "needs a `forward`"),
        ({"factory": lambda: UnlearnableModule(NETWORK), "shards": 1}, "share the trainable 'model.weight'"),
        ({"factory": lambda: UnlearnableModule(nn.Embedding.from_pretrained(TABLE, False))}, "share the trainable"),
        ({"shards": 0}, "`shards`"),
        ({"aggregate": "median"}, "`aggregate`"),
        ({"backbone": "resnet18"}, "`backbone`"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ShardedModule(**{"factory": Member, "shards": 2} | arguments)


class Then(nn.Module):
    def __init__(self, layer, after):
        super().__init__()
        self.layer, self.after = layer, after

    def forward(self, inputs):
        return self.after(self.layer(inputs))


@pytest.mark.parametrize("classes", [3, 4], ids=["fewer classes than tokens", "as many"])
@pytest.mark.parametrize(
    ("layer", "after", "options", "axis"),
    [
        (nn.Linear, lambda x: x, {}, 2),
        (nn.Linear, lambda x: x.transpose(1, 2), {}, 1),
        (lambda *sizes: nn.Conv1d(*sizes, 1), lambda x: x, {}, 1),
        (lambda *sizes: nn.Conv1d(*sizes, 1), lambda x: x.transpose(1, 2).contiguous(), {"class_dim": -1}, 2),
    ],
    ids=["tagger", "transposed", "convolution", "told"],
)
def test_the_softmax_is_over_the_classes(layer, after, options, axis, classes):
    inputs, labels = INPUTS.view(3, 4, 4), LABELS.view(3, 4)
    model = ShardedModule(lambda: UnlearnableModule(Then(layer(4, classes), after)), 2, **options)
    mean = torch.stack([member(inputs).softmax(axis) for member in model.members]).mean(0).detach()
    torch.testing.assert_close(model(inputs), mean)
    loss, accuracy = functional.nll_loss(mean.movedim(axis, 1).log(), labels), (mean.argmax(axis) == labels).float()
    (logged,) = trainer_for().validate(model, DataLoader(TensorDataset(inputs, labels), 3), verbose=False)
    assert logged == pytest.approx({"val_loss": loss.item(), "val_acc": accuracy.mean().item()})


def test_members_take_several_inputs():
    class Masked(Member):
        def forward(self, inputs, mask):
            return self.net(inputs * mask)

    model, mask = ShardedModule(Masked, 2, unpack=lambda batch: (batch[:2], batch[2])).eval(), (INPUTS > 0).float()
    mean = torch.stack([member(INPUTS, mask).softmax(1) for member in model.members]).mean(0)
    for result in (model(INPUTS, mask), model(INPUTS, mask=mask), model(inputs=INPUTS, mask=mask)):
        torch.testing.assert_close(result, mean)
    (logged,) = trainer_for().validate(model, DataLoader(TensorDataset(INPUTS, mask, LABELS), 12), verbose=False)
    assert logged["val_loss"] == pytest.approx(functional.nll_loss(mean.log(), LABELS).item())
