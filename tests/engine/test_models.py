"""Real architectures, anchors and public tensors."""

import copy
import operator
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from lightning_unlearn import NoisyFinetune, Retrain, UnlearnableModule, UnlearningError
from tests.support import Net, People, fitted, loader, state_of, trainer_for


def noisy(**options):
    return NoisyFinetune(epsilon=1.0, delta=1e-5, **options)


def changed(model, before):
    return {name for name, tensor in state_of(model).items() if not torch.equal(tensor, before[name])}


def test_a_stock_resnet():
    images = TensorDataset(torch.randn(10, 3, 16, 16), torch.arange(10) % 2)
    method, model = (
        noisy(steps=1, anchor="fresh"),
        UnlearnableModule(resnet18(num_classes=2), optimizer=torch.optim.SGD),
    )
    trainer, _ = fitted(method, model, loader(images, batch_size=10), max_epochs=1)
    before = state_of(model)
    certificate = trainer.unlearn([0, 1])
    certificate.verify(method.checkpoint_path)
    assert changed(model, before) == set(before) and certificate.assumptions == ()


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(12, 16), nn.Embedding(5, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 12, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return {"logits": self.head(self.layer(self.tokens(tokens) + self.positions.weight)[:, -1])}


def test_a_transformer_with_tied_weights_and_dict_batches():
    rows = [{"tokens": tokens, "label": tokens[-1]} for tokens in torch.randint(12, (48, 5))]
    model = UnlearnableModule(
        TiedTransformer(),
        optimizer=partial(torch.optim.Adam, lr=0.02),
        unpack=lambda batch: ({"tokens": batch["tokens"]}, batch["label"]),
        output=operator.itemgetter("logits"),
    )
    trainer, _ = fitted(noisy(), model, loader(rows), max_epochs=6)
    before = state_of(model)
    trainer.unlearn([0]).verify(model)
    assert changed(model, before) == set(before) and model.model.head.weight is model.model.tokens.weight
    assert trainer.test(model, loader(rows), verbose=False)[0]["test_acc"] > 0.8


def test_lora_adapters_on_a_public_base():
    peft = pytest.importorskip("peft")
    adapted = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, target_modules=["0", "3"]), Net(norm=True).layers.eval()
    )
    trainer, model = fitted(noisy(), UnlearnableModule(adapted))
    assert "frozen parameters" in str(trainer.unlearn([1]).assumptions)
    before = state_of(model)
    certificate = trainer_for(noisy(public="frozen")).unlearn([0], model=model, train_dataloaders=loader())
    certificate.verify(model)
    assert changed(model, before) == {name for name in before if "lora_" in name}
    assert any("declared public" in sentence for sentence in certificate.assumptions)


@pytest.mark.parametrize("adopted", [False, True])
def test_a_frozen_batch_norm_that_learnt_its_statistics_is_not_public(adopted):
    model = Net(norm=True)
    model.layers[:2].requires_grad_(False)
    trainer_for(*[] if adopted else [noisy(dirpath="lineage")]).fit(model, loader())
    model.layers[1].running_mean += 1e6
    trainer_for(noisy(public="frozen", dirpath="lineage")).unlearn([0], model=model, train_dataloaders=loader())
    assert model.layers[1].running_mean.abs().max() < 10


@pytest.mark.parametrize(("public", "message"), [("backbone.*", "matches nothing"), ("layers.0", "have changed")])
def test_public_is_checked(public, message):
    trainer, _ = fitted(noisy(public=public))
    with pytest.raises(UnlearningError, match=message):
        trainer.unlearn([0])


def test_a_compiled_model_has_the_names_and_digest_of_the_plain_one():
    model = Net()
    model.layers = torch.compile(model.layers, backend="eager")
    method = noisy(anchor=Net())
    with torch.compiler.set_stance("force_eager"):
        trainer, _ = fitted(method, torch.compile(model, backend="eager"))
        certificate = trainer.unlearn([0])
    plain = Net()
    plain.layers.load_state_dict(model.layers._orig_mod.state_dict())
    for same in (model, plain, method.checkpoint_path):
        certificate.verify(same)


@pytest.mark.parametrize("kind", ["initial", "module", "state dict", "submodule", "factory"])
def test_the_result_lies_at_the_anchor(kind):
    model = Net()
    start = copy.deepcopy(model)
    anchors = {"module": model, "state dict": model.state_dict(), "submodule": model.layers, "factory": lambda: start}
    trainer, _ = fitted(noisy(anchor=anchors.get(kind, kind), recovery_epochs=0, noise_scale=1e-4), model)
    certificate = trainer.unlearn([0])
    torch.testing.assert_close(state_of(model), state_of(start), atol=3e-3, rtol=0)
    assert len(certificate.assumptions) == 1 and "not depend on the training data" in certificate.assumptions[0]


def test_anchors_that_cannot_serve():
    _, model = fitted(noisy(anchor="zero"))
    for anchor, message in [(model, "trained model itself"), (nn.Linear(2, 2), "match none"), ("initial", "not kept")]:
        with pytest.raises(UnlearningError, match=message):
            trainer_for(Retrain(anchor=anchor)).unlearn([0], model=model, train_dataloaders=loader())


def test_a_fresh_anchor_says_that_it_discards_pretraining():
    trainer, _ = fitted(Retrain(anchor="fresh"))
    with pytest.warns(UserWarning, match="discards any pretraining"):
        trainer.unlearn([0])


class Deferred(Net):
    """Builds its layers in `configure_model`, owns its data, and has a scheduler sized by the Trainer."""

    def __init__(self):
        super().__init__()
        self.layers = None

    def configure_model(self):
        self.layers = self.layers or Net().layers

    def train_dataloader(self):
        return loader(People())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def configure_callbacks(self):
        return noisy()


def test_a_module_that_brings_its_own_layers_data_and_callback():
    trainer = trainer_for()
    trainer.fit(Deferred())
    trainer.save_checkpoint("model.ckpt")
    model = Deferred()
    trainer_for().unlearn(range(9), model=model, ckpt_path="model.ckpt").verify(model)
