"""`LayerFeatures` on tiny models from torchvision, timm and Hugging Face."""

import pytest
import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision import models, transforms

from lightning_unlearn import LayerFeatures, UnlearningError

SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def output_of(net, name, *args, **kwargs):
    found = []
    with net.get_submodule(name).register_forward_hook(lambda *call: found.append(call[2])):
        net(*args, **kwargs)
    return found[-1][0] if isinstance(found[-1], tuple) else found[-1]


def resnet():
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 32))


def swin():  # at 32 pixels its first stage is 8 × 8 × 8, so the shape does not say where the channels are
    return models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [4, 4])


def convnext():
    return timm.models.ConvNeXt(depths=(2, 2, 1, 1), dims=(8, 16, 16, 24))


def vit():
    return timm.models.VisionTransformer((16, 32), 8, embed_dim=16, depth=3, num_heads=2, reg_tokens=4)


def dino():
    return hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(image_size=32, patch_size=8, **SMALL))


def hf_swin():
    return hf.SwinModel(hf.SwinConfig(image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4))


def hf_resnet():
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]))


def resized():
    return nn.Sequential(transforms.Resize((32, 32)), models.VisionTransformer(32, 8, 3, 2, 16, 24))


def patches(extra, *sides):
    return lambda tokens: tokens[:, extra:].mT.unflatten(2, sides)


VISION = [
    (resnet, (64, 64), "layer2", lambda maps: maps),
    (swin, (32, 32), "features.1", lambda maps: maps.permute(0, 3, 1, 2)),
    (swin, (32, 64), "features.1", lambda maps: maps.permute(0, 3, 1, 2)),
    (convnext, (32, 32), "stages.0", lambda maps: maps),
    (hf_resnet, (32, 32), "encoder.stages.1", lambda maps: maps),
    (vit, (16, 32), "blocks.1", patches(5, 2, 4)),
    (dino, (32, 32), "encoder.layer.1", patches(5, 4, 4)),
    (hf_swin, (32, 32), "encoder.layers.1.blocks.0", patches(0, 4, 4)),
    (resized, (20, 28), "1.encoder.layers.encoder_layer_1", patches(1, 4, 4)),
]


@pytest.mark.parametrize(("build", "size", "name", "as_maps"), VISION)
def test_images_are_pooled_over_their_grid(build, size, name, as_maps):
    net, x = build(), torch.randn(3, 3, *size)
    features = LayerFeatures(net, {name: 2}, example=x[:1])
    expected = F.adaptive_avg_pool2d(as_maps(output_of(net, name, x)), 2).flatten(1)
    assert_close(features(x), F.normalize(expected))
    for limit in (40, 300):
        chosen = LayerFeatures(net, example=x, max_features=limit)
        assert limit / 3 < chosen.num_features <= limit
        assert_close(chosen(x)[1:2], chosen(x[1:2]), atol=1e-4, rtol=0)
    assert len(chosen.layers) > 1
    assert torch.equal(LayerFeatures(net, chosen.layers, example=x)(x), chosen(x))


def test_a_resnet_is_read_at_the_end_of_each_stage():
    net = models.resnet18()
    small = LayerFeatures(net, example=torch.zeros(1, 3, 64, 64))
    assert small.layers == {"layer1": 4, "layer2": 4, "layer3": 2} and small.num_features == 4096
    assert list(LayerFeatures(net, example=torch.zeros(1, 3, 96, 96)).layers) == [f"layer{n}" for n in (1, 2, 3, 4)]


def test_the_class_token_is_apart_and_another_grid_is_refused():
    net, x = dino(), torch.randn(2, 3, 32, 32)
    features = LayerFeatures(net, {"layernorm": ["first", 2]}, example={"pixel_values": x})
    assert_close(features(pixel_values=x)[:, :16], F.normalize(net(x).pooler_output))
    with pytest.raises(UnlearningError, match="gave 36 patches, but 16"):
        features(pixel_values=torch.randn(2, 3, 48, 48))


def bert():
    return hf.BertModel(hf.BertConfig(vocab_size=30, **SMALL))


def roberta():
    return hf.RobertaForMaskedLM(hf.RobertaConfig(vocab_size=30, type_vocab_size=1, **SMALL))


def albert():
    return hf.AlbertModel(hf.AlbertConfig(vocab_size=30, embedding_size=8, **SMALL))


def gpt2():
    return hf.GPT2Model(hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0))


class MakesItsMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = bert()

    def forward(self, input_ids):
        return self.bert(input_ids, input_ids != 0).last_hidden_state


class TorchEncoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=batch_first)
        self.embedding, self.encoder = nn.Embedding(30, 16), nn.TransformerEncoder(layer, 2, None, batch_first)
        self.axis = 0 if batch_first else 1

    def forward(self, input_ids):
        return self.encoder(self.embedding(input_ids).movedim(0, self.axis), src_key_padding_mask=input_ids == 0)


TEXTS = [[5, 9, 3, 7, 11, 4, 8], [6, 12, 20], [13]]


def padded(side, texts=TEXTS):
    rows = [torch.tensor(text, dtype=torch.long) for text in texts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("build", [bert, roberta, albert, gpt2])
def test_a_text_has_the_features_that_it_has_alone(build, side):
    features = LayerFeatures(build(), example=padded(side))
    alone = torch.cat([features(input_ids=torch.tensor([text])) for text in TEXTS])
    assert_close(features(**padded(side)), alone, atol=1e-4, rtol=0)
    assert len(features.layers) > 1
    widths = {tap.layout.channels for tap in features._taps.values()}
    assert widths == {16, 64 if build is gpt2 else 24}  # the blocks and their hidden units, not the vocabulary's logits


def test_hidden_units_are_read_after_their_activation():
    llama = hf.LlamaModel(hf.LlamaConfig(vocab_size=30, **SMALL))
    assert LayerFeatures(llama, example=padded("right"), max_features=40).layers == {
        "layers.1.mlp.act_fn": "opening",
        "layers.2": 1,
    }


def test_an_example_of_two_tokens_does_not_swap_the_axes():
    net = hf.XLNetModel(hf.XLNetConfig(vocab_size=30, d_model=16, n_layer=2, n_head=2, d_inner=24))
    short, long = (LayerFeatures(net, example=padded("right", [text])) for text in ([4, 5], TEXTS[0]))
    assert torch.equal(short(padded("right")), long(padded("right")))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("build", [MakesItsMask, lambda: TorchEncoder(True), lambda: TorchEncoder(False)])
@torch.no_grad()
def test_a_mask_is_found_inside_a_wrapper(build, side):
    features = LayerFeatures(build(), example=torch.zeros(1, 4, dtype=torch.long))
    alone = torch.cat([features(torch.tensor([text])) for text in TEXTS])
    assert_close(features(padded(side)["input_ids"]), alone, atol=1e-4, rtol=0)


def test_tokens_are_pooled_under_the_mask():
    net = bert()
    features = LayerFeatures(
        net, {"encoder.layer.1": [1, 2, "first", "max"], "encoder": "opening"}, example=padded("right")
    )
    for text, found in zip(TEXTS, features(padded("left")), strict=True):
        states = net(torch.tensor([text]), output_hidden_states=True).hidden_states
        tokens = states[2][0]
        halves = F.adaptive_avg_pool1d(tokens.T, 2).flatten()
        opening = (-torch.arange(len(text)) / 4).exp() @ states[3][0]
        blocks = [tokens.mean(0), halves, tokens[0], tokens.amax(0), opening]
        assert_close(found, torch.cat([F.normalize(block, dim=0) for block in blocks]))
    assert not features(padded("right", [[4], []]))[1].any()


def test_layers_that_cannot_be_read_are_refused():
    with pytest.raises(ValueError, match=r"'encoder.layer' does not run.*encoder\.layer\.0,"):
        LayerFeatures(bert(), {"encoder.layer": 1}, example=padded("right"))
    with pytest.raises(ValueError, match="runs before 'encoder' is given the attention mask"):
        LayerFeatures(TorchEncoder(False), {"embedding": 1}, example=torch.zeros(1, 4, dtype=torch.long))
    with pytest.raises(ValueError, match="compiled or scripted"):
        LayerFeatures(torch.compile(nn.Linear(2, 2)), example=torch.zeros(1, 2))
