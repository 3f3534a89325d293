"""`LayerFeatures` on plain torch modules: what it computes, refuses and keeps."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import LayerFeatures, LinearProbe, Ridge, UnlearningError
from tests.support import fitted, same_bits, state_of

EXAMPLE = torch.zeros(1, 3, 16, 16)


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(nn.Conv2d(4, 6, 3, stride=2, padding=1), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5), nn.ReLU(inplace=True)),
    )


def images(rows=5):
    return torch.randn(rows, 3, 16, 16, generator=torch.Generator().manual_seed(1))


def block(maps, grid):
    return F.normalize(F.adaptive_avg_pool2d(maps, grid).flatten(1))


def hooks_on(module):
    return [hook for part in module.modules() for hook in (*part._forward_hooks, *part._forward_pre_hooks)]


def test_blocks_are_pooled_scaled_and_joined_before_anything_overwrites_them():
    net, x = convnet(), images()
    features = LayerFeatures(net, {"3": 3, "1": [16, "max"], "8": 1}, example=EXAMPLE)
    first = net[:2](x)
    expected = [block(net[:4](x), 3), block(first, 16), F.normalize(first.amax((2, 3))), F.normalize(net[:9](x))]
    assert_close(features(x), torch.cat(expected, dim=1))
    assert features.num_features == 54 + 1024 + 4 + 5
    assert (features(x)[:, -5:] < 0).any()


def test_flips_are_averaged_only_on_request():
    net, x = convnet(), images()
    flipped = LayerFeatures(net, {"3": 2}, example=EXAMPLE, flip=True)
    assert_close(flipped(x), block(net[:4](x) + net[:4](x.flip(-1)), 2))
    chosen = LayerFeatures(net, example=EXAMPLE)
    assert not torch.allclose(chosen(x), chosen(x.flip(-1)), atol=0.01)


def test_the_pass_stops_after_the_last_layer_and_leaves_no_hooks():
    net, ran = convnet(), []
    features = LayerFeatures(net, {"2": 2}, example=EXAMPLE)
    with net[3].register_forward_pre_hook(lambda *_: ran.append(True)):
        features(images())
    with pytest.raises(RuntimeError, match="channels"):
        features(torch.zeros(1, 2, 16, 16))
    assert not ran and not hooks_on(net)
    assert net(images()).shape == (5, 5)


def test_a_module_that_runs_twice_is_read_at_its_last_run_or_the_one_named():
    shared, x = nn.Conv2d(3, 3, 3), images()
    features = LayerFeatures(nn.Sequential(shared, nn.Tanh(), shared), {"0": 2, "0@1": 2, "2": 1}, example=EXAMPLE)
    last = shared(shared(x).tanh())
    assert_close(features(x), torch.cat([block(last, 2), block(shared(x), 2), block(last, 1)], dim=1))


def test_neither_the_example_nor_a_batch_mate_leaves_a_trace():
    net, x = convnet(), images()
    before, random = state_of(net), torch.get_rng_state()
    one, other = LayerFeatures(net, example=EXAMPLE), LayerFeatures(convnet(), example=torch.nan * x)
    assert pickle.dumps(one.layers) == pickle.dumps(other.layers)
    assert not [value for value in vars(other).values() if isinstance(value, torch.Tensor)]
    one.train()
    net.train()
    assert_close(one(x)[:1], other(x[:1]))
    assert same_bits(net, before) and torch.equal(random, torch.get_rng_state())


def test_threads_share_it_and_the_backbone_stays_usable_meanwhile():
    class Meeting(nn.Module):
        barrier = None

        def forward(self, inputs):
            if self.barrier:
                self.barrier.wait(30)  # so that every thread's hooks are in place
            return inputs

    meeting, x = Meeting(), images()
    net = nn.Sequential(meeting, convnet())
    features = LayerFeatures(net, {"1.2": 2, "1.4": 1}, example=EXAMPLE)
    jobs = [(features, x[:2]), (features, x[2:]), (net, x)]
    expected = [module(inputs) for module, inputs in jobs]
    meeting.barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda job: job[0](job[1]), jobs)), expected)
    assert not hooks_on(net)


def test_copies_read_their_own_backbone():
    features, x = LayerFeatures(convnet(), example=EXAMPLE), images()
    expected, copies = features(x), [copy.deepcopy(features), pickle.loads(pickle.dumps(features))]
    nn.init.zeros_(features.backbone[0].weight)
    assert all(torch.equal(twin(x), expected) for twin in copies)


def test_precision_follows_the_backbone_but_is_never_below_single():
    features, x = LayerFeatures(convnet(), {"4": 2}, example=EXAMPLE), images()
    with torch.autocast("cpu"):
        assert_close(features(x).norm(dim=1), torch.ones(5))
    assert features.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize("other", [{"layers": {"2": 2}}, {"flip": True}])
def test_other_features_of_equal_width_do_not_pass_for_these(other, tmp_path):
    def probe(**changes):
        return LinearProbe(LayerFeatures(convnet(), **{"layers": {"1": 2}} | changes, example=EXAMPLE), 16, 2)

    rows = DataLoader(TensorDataset(images(12), torch.arange(12) % 2), 4)
    trainer, model = fitted(Ridge(dirpath=tmp_path / "lineage"), probe(), rows)
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    probe().load_state_dict(state)
    with pytest.raises(UnlearningError, match=r"saved by a LayerFeatures with layers=\{'1': 2\}"):
        probe(**other).load_state_dict(state)
    model.backbone = probe(**other).backbone
    with pytest.raises(UnlearningError):
        trainer.unlearn([3])


def test_a_deletion_gives_the_head_of_a_fresh_fit_and_its_checkpoint_loads(tmp_path):
    def fit(name, rows):
        features = LayerFeatures(convnet(), example=EXAMPLE, max_features=64)
        model = LinearProbe(features, features.num_features, 2)
        return fitted(Ridge(dirpath=tmp_path / name), model, DataLoader(rows, 1))

    rows = TensorDataset(images(20), torch.arange(20) % 2)
    trainer, model = fit("all", rows)
    trainer.unlearn([0, 1]).verify(model)
    assert same_bits(model.head, fit("retained", Subset(rows, range(2, 20)))[1].head)
    blank = LayerFeatures(convnet(), example=EXAMPLE, max_features=64)
    nn.init.zeros_(blank.backbone[0].weight)
    loaded = LinearProbe.load_from_checkpoint(trainer.callbacks[0].checkpoint_path, backbone=blank)
    assert torch.equal(loaded(images()), model(images()))


def test_signals_and_vectors():
    signal = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.ReLU())
    x = torch.randn(3, 2, 12)
    expected = F.normalize(F.adaptive_avg_pool1d(signal(x), 3).flatten(1))
    assert_close(LayerFeatures(signal, {"3": 3}, example=x)(x), expected)
    table = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU())
    assert LayerFeatures(table, example=torch.zeros(1, 4)).num_features == 14


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": {"11": 1}}, "no layer '11'. Did you mean '1'. The valid names are: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9"),
        ({"layers": {}}, "must map names"),
        ({"layers": ["1"]}, "must map names"),
        ({"layers": {"1": 0}}, "whole number of at least 1"),
        ({"layers": {"1": 2.5}}, "whole number"),
        ({"layers": {"1": []}}, "whole number"),
        ({"layers": {"1": "first"}}, "the side of a grid or 'max'"),
        ({"layers": {"3": 9}}, "8 × 8 positions.*at most 8"),
        ({"layers": {"8": 2}}, "no positions"),
        ({"layers": {"1": 4}, "max_features": 63}, "give 64 features, but `max_features` is 63"),
        ({"max_features": 3}, "Raise it to at least 4"),
        ({"max_features": 0}, "`max_features` must be"),
        ({"example": torch.zeros(3, 16, 16)}, "with its first axis"),
        ({"example": torch.zeros(1, 4), "flip": True}, "`flip` needs images"),
        ({"backbone": "resnet18"}, "must be a torch.nn.Module"),
        ({"backbone": nn.Identity()}, "Name them in `layers`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        LayerFeatures(**{"backbone": convnet(), "example": EXAMPLE} | arguments)
