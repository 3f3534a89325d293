"""By default a request starts where training did, unless that start is known to have seen the rows."""

import copy
import shutil
from pathlib import Path

import pytest
import timm
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import Subset, TensorDataset
from torchvision import models

from lightning_unlearn import NoisyFinetune, Retrain, UnlearnableModule, UnlearningError
from lightning_unlearn.methods.anchored.initialisers import is_pattern, new_values
from lightning_unlearn.store.state import named_tensors
from tests.contract.cases import BUDGET
from tests.fixtures.released import FOLDERS, stored
from tests.support import FEATURES, Net, People, fitted, loader, same_bits, state_of, trainer_for

WITHOUT_1 = Subset(People(), [0, *range(2, 48)])


def retrains_like_a_plain_fit(model, **flags):
    plain = copy.deepcopy(model)
    trainer, _ = fitted(Retrain(), model, **flags)
    certificate = trainer.unlearn([1])
    trainer_for(**flags).fit(plain, loader(WITHOUT_1))
    assert same_bits(model, plain)
    return certificate


def test_the_users_own_initialisation_is_kept_and_assumed():
    model = Net(norm=True)
    nn.init.constant_(model.layers[3].weight, 0.3)
    model.register_buffer("table", torch.randn(4), persistent=False)
    certificate = retrains_like_a_plain_fit(model)
    assert certificate.parameters["anchor"] == "initial" and "start of the first fit" in certificate.assumptions[0]


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)

    def on_train_epoch_end(self):
        self.layers[0].requires_grad_(True)
        self.layers[3].requires_grad_(False)


class Teaching(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for mean, parameter in zip(self.teacher.parameters(), self.layers.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.5)


def frozen_with_statistics():
    model = Net(norm=True)
    model.layers[:2].requires_grad_(False)
    return model


@pytest.mark.parametrize("make", [Thawing, Teaching, frozen_with_statistics])
def test_frozen_parameters_train_as_they_did(make):
    retrains_like_a_plain_fit(make())


def test_a_layer_that_only_a_later_fit_froze_is_trained_again():
    model = Net()
    start = state_of(model)
    fitted(Retrain(), model)
    model.layers[0].requires_grad_(False)
    fitted(Retrain(), model)[0].unlearn([1])
    assert not torch.equal(model.layers[0].weight, start["layers.0.weight"]) and not model.layers[0].bias.requires_grad


def resumed(method):
    (trainer := trainer_for()).fit(Net(), loader())
    trainer.save_checkpoint("plain.ckpt")
    (trainer := trainer_for(method, max_epochs=3)).fit(Net(), loader(), ckpt_path="plain.ckpt")
    return trainer


def after_a_plain_fit(method, first=None, second=None):
    trainer_for().fit(model := Net(), loader(first))
    return fitted(method, model, loader(second))[0]


def on_the_same_data_set(method):
    return after_a_plain_fit(method, Subset(people := People(), range(9)), people)


def out_of_another_lineage(method):
    (model := Net()).load_state_dict(fitted(Retrain())[1].state_dict())
    return fitted(method, model)[0]


def out_of_the_next_folder(method):
    (model := Net()).load_state_dict(fitted(Retrain(dirpath="first"))[1].state_dict())
    return fitted(method, model)[0]


def around_a_trained_part(method):
    (model := Net()).part = fitted(Retrain(dirpath="far/away"))[1]
    return fitted(method, model)[0]


@pytest.mark.parametrize(
    "fit",
    [
        resumed,
        after_a_plain_fit,
        on_the_same_data_set,
        out_of_another_lineage,
        out_of_the_next_folder,
        around_a_trained_part,
    ],
)
def test_a_start_that_saw_the_rows_is_not_kept(fit):
    with pytest.warns(UserWarning, match="a request starts from a new initialisation"):
        trainer = fit(Retrain(dirpath="lineage"))
    assert not Path("lineage/initial.pt").exists() and trainer.unlearn([1]).parameters["anchor"] == "fresh"


@pytest.mark.parametrize("fit", [resumed, on_the_same_data_set])
def test_nor_can_the_user_vouch_for_it(fit):
    with pytest.warns(UserWarning, match="WOULD BE REFUSED.*not kept"):
        trainer = fit(Retrain(anchor="initial"))
    with pytest.raises(UnlearningError, match="not kept"):
        trainer.unlearn([1])


def test_pretraining_on_other_rows_is_kept():
    people = People()
    for first, second in [(People(range(100, 148)), people), (Subset(people, range(9, 48)), Subset(people, range(9)))]:
        assert after_a_plain_fit(Retrain(), first, second).unlearn([1]).parameters["anchor"] == "initial"


def test_the_same_names_under_another_transform_are_no_pretraining():
    (other := People(range(100, 148))).names = People().names
    with pytest.warns(UserWarning, match="a request starts from a new initialisation"):
        assert after_a_plain_fit(Retrain(ids="names"), other).unlearn(["p1"]).parameters["anchor"] == "fresh"


def test_a_sample_that_may_have_missed_common_rows_is_warned_of(monkeypatch):
    monkeypatch.setattr("lightning_unlearn.engine.past._COMPARED", 6)
    with pytest.warns(UserWarning, match="BOTH FITS HAVE"):
        after_a_plain_fit(Retrain(), People(range(1, 48, 8)))


def test_a_url_as_root_leaves_the_start_to_dirpath():
    trainer, _ = fitted(Retrain(dirpath="lineage"), default_root_dir="memory://runs")
    assert trainer.unlearn([1]).parameters["anchor"] == "initial"


class Normalising(Net):
    def on_train_end(self):
        self.layers[0].weight.data /= 2


class Peeking(Net):
    def on_train_start(self):
        self.print(self.trainer.train_dataloader.dataset.names)


class Restoring(Net):
    def on_train_end(self):
        assert len(self.trainer.train_dataloader.dataset)
        self.load_state_dict(torch.load(self.trainer.checkpoint_callback.best_model_path)["state_dict"])


@pytest.mark.parametrize("make", [Normalising, Peeking])
def test_hooks_that_would_fail_a_request_are_named_at_fit(make):
    with pytest.warns(UserWarning, match="WOULD BE REFUSED.*on_train_"):
        trainer, _ = fitted(Retrain(), make(), max_epochs=1)
    with pytest.raises(UnlearningError):
        trainer.unlearn([1])


@pytest.mark.filterwarnings("error:UNLEARNING WOULD")
def test_an_earlier_checkpoint_and_a_share_of_the_batches_are_served():
    worst = ModelCheckpoint(monitor="train_loss", mode="max")
    trainer, model = fitted(Retrain(), Restoring(), loader(batch_size=6), worst, limit_train_batches=0.125)
    trainer.unlearn(range(6)).verify(model)


def test_a_lost_start_is_not_passed_over_in_silence():
    trainer, _ = fitted(Retrain(dirpath="lineage"))
    Path("lineage/initial.pt").unlink()
    with pytest.raises(UnlearningError, match=r"initial\.pt.*another `anchor`"):
        trainer.unlearn([1])


def test_a_lineage_of_release_0_1_without_a_start_goes_on_at_the_defaults():

    folder, model = shutil.copytree(stored("ferrari"), Path("lineage")), FOLDERS["ferrari"][1]()
    trainer = trainer_for(Retrain(dirpath=folder, ids="names"))
    assert trainer.unlearn(["p5"], model=model, train_dataloaders=loader()).parameters["anchor"] == "fresh"


class Centred(Net):
    def __init__(self, fits=False):
        super().__init__()
        self.register_buffer("mean", torch.full((FEATURES,), 5.0))

    def on_fit_start(self):
        if self.hparams.fits:
            self.mean += self.trainer.num_devices


def test_a_buffer_that_a_hook_fits_starts_from_before_that():
    retrains_like_a_plain_fit(Centred(fits=True))


def test_a_constant_that_the_user_fitted_again_is_not_put_back():
    trainer, model = fitted(Retrain(), Centred())
    model.mean.fill_(2)
    certificate = trainer.unlearn([1])
    assert model.mean[0] == 2 and "'mean'" in str(certificate.assumptions) and certificate.leftovers == ("initial.pt",)


@pytest.mark.parametrize("lines", [11, 14])
def test_a_resized_table_keeps_its_size_and_none_of_its_training(lines):
    users, model = torch.arange(44) % 11, UnlearnableModule(nn.Embedding(12, 3))
    start = model.model.weight.detach().clone()
    method = NoisyFinetune(**BUDGET, noise_scale=1e-5, recovery_epochs=0)
    trainer, _ = fitted(method, model, loader(TensorDataset(users, users % 3)))
    model.model = nn.Embedding.from_pretrained(torch.full((lines, 3), 99.0), freeze=False)
    with pytest.warns(UserWarning, match="changed size"):
        trainer.unlearn([1])
    assert len(model.model.weight) == lines and model.model.weight.max() < 9
    torch.testing.assert_close(model.model.weight[:11], start[:11], atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("error:.*(REFUSED|new initialisation)")
def test_lazy_layers_are_initialised_anew():
    trainer, model = fitted(Retrain(), UnlearnableModule(nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 3))))
    trainer.unlearn([1]).verify(model)


TEXT = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 20}
NETWORKS = {
    "BERT": lambda: transformers.BertForSequenceClassification(transformers.BertConfig(**TEXT)),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "timm's ViT": lambda: timm.create_model("vit_tiny_patch16_224", **VIT),
    "timm's ConvNeXt": lambda: timm.models.ConvNeXt(depths=(1,) * 4, dims=(16,) * 4, num_classes=20),
    "a timm model as named": lambda: timm.create_model("test_efficientnet", num_classes=20),
    "torchvision's ViT": lambda: models.VisionTransformer(8, 4, 1, 2, 16, 32, num_classes=20),
    "torchvision's Swin": lambda: models.SwinTransformer([2, 2], 16, [2], [2], [4, 4], num_classes=20),
    "torchvision's MobileNet": lambda: models.MobileNetV2(20, 0.25, [[1, 16, 1, 1]]),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(16, 16)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(16, 16)),
    "the older weight norm": lambda: nn.utils.weight_norm(nn.Linear(16, 16)),
    "the older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(16, 16)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", NETWORKS)
def test_an_adopted_network_starts_as_its_library_starts_it(name):
    model = nn.Sequential(NETWORKS[name]())
    built = {key: tensor.detach().double().clone() for key, tensor in named_tensors(model).items()}
    for tensor in named_tensors(model).values():
        tensor.detach().fill_(77)
    trained = state_of(model)
    values = new_values(model, list(built), library_first=True)
    assert same_bits(model, trained) and values.keys() == built.keys()
    for key, value in values.items():
        size, expected = value.double().square().mean().sqrt(), built[key].square().mean().sqrt()
        assert float(size) == pytest.approx(float(expected), rel=0.3 if value.numel() > 99 else 1, abs=1e-5), key


def test_an_adopted_model_keeps_only_the_buffers_that_cannot_hold_data():
    assert all(map(is_pattern, [torch.arange(5)[None], torch.ones(4, 4).tril(), torch.ones(4, 4).triu(1).bool()]))
    assert not any(map(is_pattern, [torch.arange(5) * 2, torch.ones(4, 4).tril() * 3, torch.eye(3), torch.ones(())]))
    model = Centred()
    model.register_buffer("positions", torch.arange(4))
    with pytest.raises(UnlearningError, match=r"resets 'mean', so"):
        trainer_for(Retrain(dirpath="lineage")).unlearn([1], model=model, train_dataloaders=loader())
    trainer_for(Retrain(dirpath="lineage", public="mean")).unlearn([1], model=model, train_dataloaders=loader())
    assert model.positions.tolist() == [0, 1, 2, 3]


class Adversaries(Net):
    """Each of two optimizers steps on a loss whose gradient is known. The first loss reaches both parameters."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.layers, self.first, self.second = None, nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(9))

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (self.first + 5 * self.second, -2 * self.second), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss.sum())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=100.0) for parameter in self.parameters()]


def test_under_manual_optimisation_each_batch_is_one_clipped_step_along_the_optimizers_gradients():
    settings = {"steps": 4, "lr": 0.1, "grad_clip": 1.0, "model_clip": 1e-9, "noise_scale": 1e-3, "recovery_epochs": 0}
    trainer, model = fitted(NoisyFinetune(epsilon=1e6, delta=1e-5, **settings), Adversaries())
    trainer.unlearn([1])
    moved = torch.stack([model.first.mean(), model.second.mean()])
    torch.testing.assert_close(moved, torch.tensor([-1.0, 2.0]) * 0.4 / 45**0.5, atol=4e-3, rtol=0)
