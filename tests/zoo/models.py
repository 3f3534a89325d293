"""The zoo, and what each method is to make of each model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import peft
import timm
import transformers as hf
from torch import nn
from torchvision import models as tv
from torchvision.models.detection.anchor_utils import AnchorGenerator

from lightning_unlearn.mechanisms.seeding import seeded
from tests.zoo import tasks
from tests.zoo.tasks import SIDE, WORDS

COLUMNS = ("Retrain", "NoisyFinetune", "Adopted", "SISA", "MergedShards", "Private steps", "Heads")


@dataclass(frozen=True)
class No:
    """`fit` refuses, in words that `message` matches. Without one, the method is not for such a task."""

    label: str
    message: str | None = None


@dataclass(frozen=True)
class With:
    """The method works with these arguments, which `options` makes from the animal."""

    label: str
    options: Callable


@dataclass(frozen=True)
class Animal:
    library: str
    network: Callable
    row: Callable = tasks.image
    wrap: Callable = tasks.classifier
    limits: dict = field(default_factory=dict)  # by column

    def model(self):
        return self.wrap(self.network())

    def rows(self, count, seed=0):
        with seeded(seed):
            return [self.row(number) for number in range(count)]


def narrow_resnet():
    """The first stage of the stock one, whose width is fixed."""
    network = tv.ResNet(tv.resnet.BasicBlock, [1, 1, 1, 1], num_classes=2)
    network.layer2 = network.layer3 = network.layer4 = nn.Identity()
    network.fc = nn.Linear(64, 2)
    return network


def mobilenet():
    quick = partial(nn.BatchNorm2d, momentum=0.9)  # its statistics must keep up with twenty steps
    return tv.MobileNetV2(2, 0.25, [[1, 32, 1, 2]], norm_layer=quick)


def retinanet():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    head = tv.detection.retinanet.RetinaNetHead(8, 1, 1, partial(nn.GroupNorm, 1))
    return tv.detection.RetinaNet(backbone, 1, SIDE, SIDE, anchor_generator=anchors, head=head, size_divisible=4)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, intermediate_size=16, initializer_range=0.2, use_cache=False))


def lora():
    with seeded(0):  # the public base
        base = llama()
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"]))


TEXT = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "use_cache": False}
VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 2}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8), "output_stride": 8, "num_classes": 2}
STATISTICS = {"Private steps": No("BatchNorm", "BatchNorm")}
NO_LABELS = {"Heads": No("–")}
MANUAL = No("manual optimisation", "automatic optimization")

ZOO = {
    "ResNet": Animal("torchvision", narrow_resnet, limits=STATISTICS),
    "MobileNetV2": Animal("torchvision", mobilenet, limits=STATISTICS),
    "ViT": Animal("torchvision", partial(tv.VisionTransformer, SIDE, 8, 2, 2, 16, 16, num_classes=2)),
    "Swin": Animal("torchvision", partial(tv.SwinTransformer, [4, 4], 8, [1, 1], [1, 2], [2, 2], 1, num_classes=2)),
    "RetinaNet": Animal("torchvision", retinanet, tasks.scene, tasks.Detector, NO_LABELS),
    "ConvNeXt": Animal("timm", partial(timm.models.ConvNeXt, **STAGES)),
    "DeiT": Animal("timm", partial(timm.create_model, "deit_tiny_patch16_224", **VIT)),
    "MLP-Mixer": Animal("timm", partial(timm.models.MlpMixer, 2, SIDE, patch_size=8, num_blocks=1, embed_dim=16)),
    "BERT": Animal(
        "Hugging Face",
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, intermediate_size=16)),
        tasks.sentence,
    ),
    "GPT-2": Animal(
        "Hugging Face",
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, n_positions=8, bos_token_id=0, eos_token_id=0)),
        tasks.continuation,
        tasks.language_model,
        NO_LABELS,
    ),
    "Llama": Animal("Hugging Face", llama, tasks.continuation, tasks.language_model, NO_LABELS),
    "Llama with LoRA": Animal(
        "PEFT",
        lora,
        tasks.continuation,
        tasks.language_model,
        NO_LABELS | {"Adopted": With('`public="frozen"`', lambda animal: {"public": "frozen"})},
    ),
    "T5": Animal(
        "Hugging Face",
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
        tasks.translation,
        tasks.language_model,
        NO_LABELS,
    ),
    "LSTM": Animal("torch", tasks.Recurrent, tasks.sentence),
    "Recommender": Animal(
        "torch",
        tasks.Factorisation,
        tasks.rating,
        tasks.recommender,
        NO_LABELS | {"Adopted": With("`anchor=` a factory", lambda animal: {"anchor": animal.model})},
    ),
    "GAN": Animal("torch", tasks.adversaries, tasks.point, tasks.GAN, NO_LABELS | {"Private steps": MANUAL}),
}


def table():
    """For the manual."""
    lines = [["Model", "From", *COLUMNS], ["---"] * (2 + len(COLUMNS))]
    for name, animal in ZOO.items():
        lines.append([name, animal.library, *(_cell(animal.limits.get(column)) for column in COLUMNS)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(limit):
    if isinstance(limit, No):
        return f"No: {limit.label}" if limit.message else limit.label
    return "Yes" if limit is None else f"With {limit.label}"


if __name__ == "__main__":
    print(table(), end="")
