"""Unedited architectures take the very step that one backward pass for each row gives."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torchmetrics import SumMetric
from torchvision.models import VisionTransformer

from lightning_unlearn import Langevin, PrivateTraining, UnlearningError
from tests.methods.private.problems import BUDGET, Classifier, flat, loader
from tests.methods.private.test_row_gradients import Net, Scale
from tests.support import trainer_for

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:lightning_unlearn", "ignore:.*no `val_dataloader`", "ignore:This request removes most"
)

ROWS = 6
SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}


class Module(L.LightningModule):
    def __init__(self, net, loss=None):
        super().__init__()
        self.net, self.loss = net, loss or (lambda net, x, y: F.cross_entropy(net(x), y))

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def collate(rows):
    inputs, labels = zip(*rows, strict=True)
    return pad_sequence(list(inputs), batch_first=True), torch.tensor(labels)


def words():
    return [(torch.randint(1, 12, (2 + row,)), row % 2) for row in range(ROWS)]


def arrays(*shape):
    return [(torch.randn(shape), row % 2) for row in range(ROWS)]


def hugging_face(kind, task, dropout=0.0, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def text_classifier(kind, **options):
    net = hugging_face(kind, "SequenceClassification", **options)
    return Module(net, lambda net, x, y: net(x, attention_mask=x != 0, labels=y).loss), words()


def language_model(kind, task="CausalLM", **options):
    net = hugging_face(kind, task, **options)
    return Module(net, lambda net, x, _: net(x, attention_mask=x != 0, labels=x.where(x != 0, -100)).loss), words()


def packed(fix=lambda net: net):
    def forward(m, x):
        sequences = pack_padded_sequence(m.embed(x), (x != 0).sum(1), batch_first=True, enforce_sorted=False)
        return m.rnn(sequences)[1][0][-1]

    return Module(Net(forward, embed=nn.Embedding(12, 4), rnn=fix(nn.LSTM(4, 2)))), words()


def normed(wrap):
    return Module(nn.Sequential(wrap(nn.Linear(6, 4)), nn.Tanh(), nn.Linear(4, 2))), arrays(6)


class Masked(Scale):
    def forward(self, inputs, mask):
        return super().forward(inputs) * mask


def small(function, *shape, **layers):
    return Module(Net(function, **layers)), arrays(*shape or (6,))


def penalised(net, x, y):
    return F.cross_entropy(net(x), y) + net.weight.square().sum()


BERT = partial(text_classifier, "bert", intermediate_size=8, max_position_embeddings=8)
T5 = partial(language_model, "t5", "Seq2SeqLM", d_kv=4, d_ff=8, num_decoder_layers=1, decoder_start_token_id=0)
ONE_PASS = {"BERT": BERT, "GPT-2": partial(text_classifier, "gpt2", n_positions=8)}
ONE_PASS["Llama"] = partial(text_classifier, "llama", intermediate_size=8)
ONE_PASS["checkpointed"] = lambda: small(
    lambda m, x: checkpoint(m.out, m.first(x), use_reentrant=True), first=nn.Linear(6, 4), out=nn.Linear(4, 2)
)
OWN_PASSES = {
    "GPT-2 on padded text": partial(language_model, "gpt2", n_positions=8),
    "T5": T5,
    "ViT": lambda: (Module(VisionTransformer(4, 2, 1, 2, 8, 8, num_classes=2)), arrays(3, 4, 4)),
    "packed LSTM": packed,
    "packed DPLSTM": partial(packed, ModuleValidator.fix),
    "older weight norm": partial(normed, nn.utils.weight_norm),
    "weight norm": partial(normed, nn.utils.parametrizations.weight_norm),
    "BatchNorm in eval mode": partial(normed, lambda layer: nn.Sequential(layer, nn.BatchNorm1d(4).eval())),
    "reflected padding": lambda: small(
        lambda m, x: m.conv(x).mean(2), 2, 5, conv=nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")
    ),
    "positions as many as rows": lambda: small(
        lambda m, x: (x * m.place(torch.arange(ROWS))).sum(1), ROWS, 2, place=nn.Embedding(ROWS, 2)
    ),
    "positions of the first row": lambda: small(
        lambda m, x: (x * m.place(torch.arange(3)[None])[0]).sum(1), 3, 2, place=nn.Embedding(3, 2)
    ),
    "several inputs": lambda: small(lambda m, x: m.odd(x, mask=x > 0), odd=Masked()),
    "a penalty": lambda: (Module(nn.Linear(6, 2), penalised), arrays(6)),
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("name", ONE_PASS | OWN_PASSES)
def test_a_step_is_the_mean_of_the_rows_own_gradients_each_clipped(name):
    model, rows = (ONE_PASS | OWN_PASSES)[name]()
    by_row = []
    for row in rows:
        model.training_step(collate([row]), 0).backward()
        by_row.append(torch.cat([(p * 0 if p.grad is None else p.grad).detach().flatten() for p in model.parameters()]))
        model.zero_grad()
    norms, start, ways = torch.stack(by_row).norm(dim=1), flat(model), []
    clip = float(norms.median())
    expected = (clip / norms).clamp(max=1) @ torch.stack(by_row) / ROWS

    note = LambdaCallback(on_after_backward=lambda trainer, _: ways.append(trainer.callbacks[0].probe.own_passes))
    trainer = trainer_for(PrivateTraining(epsilon=1e12, delta=1e-5, grad_clip=clip), note, max_epochs=1)
    trainer.fit(model, DataLoader(rows, ROWS, collate_fn=collate))
    assert (start - flat(model) - expected).norm() < 1e-3 * expected.norm()
    assert ways == [name in OWN_PASSES]
    trainer.unlearn([0]).verify(model)
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (partial(BERT, dropout=0.1), {}),
        (partial(T5, dropout=0.1), {"precision": "bf16-mixed"}),
        (OWN_PASSES["older weight norm"], {"accumulate_grad_batches": 2}),
    ],
    ids=["BERT", "T5", "older weight norm"],
)
def test_langevin_takes_such_steps_again(build, options):
    (model, rows), trainer = build(), trainer_for(Langevin(**BUDGET), max_epochs=1, **options)
    trainer.fit(model, DataLoader(rows, ROWS, collate_fn=collate))
    certificate = trainer.unlearn([0, 1, 2])
    assert certificate.parameters["steps"] == 1
    certificate.verify(model)


def test_a_rare_row_without_a_label_does_not_scale_the_others():
    def train(label, scale):
        data, model = loader(60), Classifier()
        data.dataset.tensors[1][5] = label
        data.dataset.tensors[0][5] *= scale
        trainer_for(PrivateTraining(**BUDGET, grad_clip=100, noise_seed=0), max_epochs=1).fit(model, data)
        return flat(model)

    torch.testing.assert_close(train(-100, 1), train(0, torch.nan))  # a row that is not finite adds nothing either


class Counts(Classifier):
    """Each call leaves traces, none of which comes from the rows. It needs a pass for each row."""

    def __init__(self):
        super().__init__(nn.PReLU())
        self.unused, self.calls, self.seen = nn.Parameter(torch.ones(())), 0, SumMetric()

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.seen.update(len(batch[0]))
        self.unused.data *= 0.5
        self.lr_schedulers().step()
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 100)]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_the_rows_own_passes_leave_no_trace_of_their_number():
    model, trainer = Counts(), trainer_for(PrivateTraining(**BUDGET, noise_seed=0), max_epochs=1)
    trainer.fit(model, loader(4, rows=12))
    assert (model.calls, model.unused.item(), model.lr_schedulers().last_epoch) == (3, 0.5**3, 3 + 1)
    assert model.seen.compute() == sum(map(len, model.served))


def test_a_hostile_row_with_a_pass_of_its_own_moves_a_step_by_no_more_than_the_clip():
    def train(value):
        torch.manual_seed(0)
        model, rows = OWN_PASSES["a penalty"]()
        rows[3][0][:] = value
        trainer_for(PrivateTraining(**BUDGET, noise_seed=0), max_epochs=1).fit(model, DataLoader(rows, ROWS))
        return flat(model).double()

    without = train(torch.nan)
    assert 0.99 < max(float((train(value) - without).norm()) * ROWS for value in (1e6, -1e6)) <= 1


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda net, x, y: F.cross_entropy(net(x) @ net(x).T, torch.arange(len(x))), "other rows"),
        (lambda net, x, y: F.cross_entropy(net(x.lerp(x.roll(1, 0), torch.rand(()))), y), "other rows"),
        (lambda net, x, y: F.cross_entropy(net(x), y, reduction="sum"), "size of its batch"),
    ],
)
def test_own_passes_do_not_silently_change_a_loss_that_couples_rows(loss, message):
    model, rows = OWN_PASSES["weight norm"]()
    model.loss = loss
    with pytest.raises(UnlearningError, match=message):
        trainer_for(PrivateTraining(**BUDGET)).fit(model, DataLoader(rows, ROWS))


def lazy():
    model = Classifier()
    model.net = nn.Sequential(nn.Dropout(0.5), nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(2))
    return model


def test_lazy_layers_start_from_the_seed_alone_and_a_new_model_gets_their_weights():
    def start(data, dirpath):
        model, first = lazy(), []
        note = LambdaCallback(on_train_batch_start=lambda *_: first.append(flat(model)))
        trainer_for(Langevin(**BUDGET, dirpath=dirpath), note, max_epochs=1).fit(model, data)
        assert (model.net[1].in_features, type(model.net[1])) == (5, nn.Linear)
        return first[0]

    assert torch.equal(start(loader(30), "one"), start(loader(7, rows=9), "other"))
    fresh = lazy()
    trainer = trainer_for(Langevin(**BUDGET, dirpath="one"))
    certificate = trainer.unlearn(range(30), model=fresh, train_dataloaders=loader(30))
    assert certificate.parameters["steps"] == 2
    certificate.verify(fresh)


def freeze(model):
    model.net[1].eval()


class FreezesForTheBatch(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        freeze(self)

    def on_train_batch_end(self, *_):
        self.train()


class FreezesInTheStep(Classifier):
    def training_step(self, batch, batch_idx):
        freeze(self)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("kind", [Classifier, FreezesForTheBatch, FreezesInTheStep])
def test_batch_norm_may_be_frozen_at_any_time_before_it_runs(kind):
    model = kind(nn.BatchNorm1d(8).requires_grad_(False))
    statistics = copy.deepcopy(model.net[1].state_dict())
    callbacks = [LambdaCallback(on_train_epoch_start=lambda _, model: freeze(model))] if kind is Classifier else []
    trainer = trainer_for(Langevin(**BUDGET), *callbacks, max_epochs=1)
    trainer.fit(model, loader(30))
    assert trainer.unlearn(range(30), model=model.train()).parameters["steps"] == 2
    torch.testing.assert_close(model.net[1].state_dict(), statistics, rtol=0, atol=0)


def test_batch_norm_that_thaws_is_stopped_before_it_reads_a_batch():
    model = Classifier(nn.BatchNorm1d(8).requires_grad_(False))
    thaw = LambdaCallback(on_train_epoch_start=lambda trainer, _: model.net[1].train(trainer.current_epoch == 1))
    with pytest.raises(UnlearningError, match="statistics of the batch"):
        trainer_for(PrivateTraining(**BUDGET), thaw, max_epochs=3).fit(model, loader(30))
    assert model.net[1].num_batches_tracked == 0


def test_sparse_adam_takes_the_steps_of_adam_on_every_row_of_the_table():
    def train(optimizer):
        torch.manual_seed(0)
        model = Module(nn.EmbeddingBag(20, 2, sparse=True, padding_idx=0))
        model.configure_optimizers = lambda: optimizer(list(model.parameters()), lr=0.1)
        start, trainer = flat(model), trainer_for(PrivateTraining(**BUDGET, noise_seed=0), max_epochs=1)
        trainer.fit(model, DataLoader(words(), 2, collate_fn=collate))
        assert (flat(model) != start).tolist() == [False] * 2 + [True] * 38  # though no row holds the words from 12 on
        return flat(model)

    torch.testing.assert_close(train(torch.optim.SparseAdam), train(torch.optim.Adam))
