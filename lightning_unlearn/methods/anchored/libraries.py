"""How Hugging Face, timm and torchvision initialise their models. None of them is imported here."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import init

from lightning_unlearn.store.state import named_modules, named_tensors

Rule = Callable[[Tensor], object]

_SAME_SHAPES = 0.9  # of a timm model's parameters, for it to count as the architecture that it is named after


def rebuilt(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Those of these tensors that a library can build anew, from a model's config or its architecture's name."""
    tensors, values = named_tensors(model), dict[str, Tensor]()
    for prefix, module in named_modules(model).items():  # the outermost first
        if (build := _builder(module)) is None:
            continue
        under = f"{prefix}.".lstrip(".")
        wanted = {n.removeprefix(under) for n in names if n.startswith(under) and n in tensors and n not in values}
        with suppress(Exception):  # a constructor can raise anything, and the layers' own initialisers are next
            with torch.device("meta"):
                fitting = _fitting(build(), module) if wanted else set()
            if wanted & fitting:
                made = named_tensors(build())
                values |= {under + name: made[name].detach() for name in wanted & fitting}
    return values


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _builder(module: Any) -> Callable[[], nn.Module] | None:
    """Only for a library's own classes: the constructor of a user's subclass might load trained weights."""
    if _library(module) == "transformers" and hasattr(module, "save_pretrained"):
        return lambda: type(module)(copy.deepcopy(module.config))
    if _library(module) == "timm" and (name := getattr(module, "pretrained_cfg", {}).get("architecture")):
        return partial(sys.modules["timm"].create_model, name, num_classes=getattr(module, "num_classes", 0))
    return None


def _fitting(made: nn.Module, module: nn.Module) -> set[str]:
    own, new = named_tensors(module), named_tensors(made)
    same = {name for name in own.keys() & new.keys() if own[name].shape == new[name].shape}
    if _library(module) != "timm":
        return same
    # A name leaves out the arguments that the model was made with, on which its buffers may depend.
    parameters = {name for name, tensor in own.items() if isinstance(tensor, nn.Parameter)}
    return same & parameters if len(same & parameters) >= _SAME_SHAPES * len(parameters) else set()


def initialise(module: Any) -> None:
    """Do in place what the module's library does once the layers have reset themselves."""
    for kind in type(module).__mro__:
        library = kind.__module__.partition(".")[0]
        if library == "timm":
            with suppress(Exception):  # whatever that leaves out is still marked
                _timm(module, kind)
        if library in ("timm", "torchvision"):
            _apply(module, _RULES.get(f"{library}.{kind.__name__}", {}))
        if library == "torchvision" and "define_relative_position_index" in vars(kind):  # Swin's attention
            module.define_relative_position_bias_table()
            module.define_relative_position_index()


def _timm(module: Any, kind: type) -> None:
    own, file = vars(kind), vars(sys.modules[kind.__module__])
    if "init_non_persistent_buffers" in own:
        module.init_non_persistent_buffers()
    if "init_weights" in own:
        module.init_weights()
    elif "_init_weights" in own:
        module.apply(module._init_weights)
    elif "forward_head" in own and "efficientnet_init_weights" in file:
        file["efficientnet_init_weights"](module)
    elif "forward_head" in own and (function := file.get("_init_weights")):
        for name, part in module.named_modules():
            function(part, **({"name": name} if "name" in inspect.signature(function).parameters else {}))


def _apply(module: nn.Module, rules: dict[type | str, Rule]) -> None:
    """A layer's class stands for the weights of all such layers, whose biases are then zero."""
    tensors = named_tensors(module) if rules else {}
    for key, rule in rules.items():
        if isinstance(key, str):
            if key in tensors:
                rule(tensors[key])
            continue
        layers: list[Any] = [layer for layer in module.modules() if isinstance(layer, key)]
        for layer in layers:
            rule(layer.weight)
            if layer.bias is not None:
                init.zeros_(layer.bias)


def _normal(std: float) -> Rule:
    return partial(init.normal_, std=std)


def _constant(value: float) -> Rule:
    return partial(init.constant_, val=value)


_HE = partial(init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
_CUT = partial(init.trunc_normal_, std=0.02)
_MOBILE: dict[type | str, Rule] = {nn.Conv2d: _HE, nn.Linear: _normal(0.01)}
_BOXES: dict[type | str, Rule] = {nn.Conv2d: _normal(0.01)}
_CLASSES = _BOXES | {"cls_logits.bias": _constant(-math.log(99))}  # a prior of 1%
# These libraries do this in their constructors, whose arguments a model does not keep.
_RULES: dict[str, dict[type | str, Rule]] = {
    "timm.ConvNeXtBlock": {"gamma": _constant(1e-6)},
    "timm.GlobalResponseNorm": {"weight": init.zeros_, "bias": init.zeros_},
    **{f"torchvision.{name}": _MOBILE for name in ("MobileNetV2", "MobileNetV3", "VGG", "RegNet")},
    **{f"torchvision.{name}": _BOXES for name in ("RPNHead", "RetinaNetRegressionHead", "FCOSRegressionHead")},
    **{f"torchvision.{name}": _CLASSES for name in ("RetinaNetClassificationHead", "FCOSClassificationHead")},
    "torchvision.ResNet": {nn.Conv2d: _HE},
    "torchvision.DenseNet": {nn.Conv2d: init.kaiming_normal_, "classifier.bias": init.zeros_},
    "torchvision.EfficientNet": {nn.Conv2d: _HE, nn.Linear: lambda w: w.uniform_(-1, 1).mul_(len(w) ** -0.5)},
    "torchvision.MNASNet": {
        nn.Conv2d: _HE,
        nn.Linear: partial(init.kaiming_uniform_, mode="fan_out", nonlinearity="sigmoid"),
    },
    "torchvision.SqueezeNet": {nn.Conv2d: init.kaiming_uniform_, "classifier.1.weight": _normal(0.01)},
    "torchvision.ConvNeXt": {nn.Conv2d: _CUT, nn.Linear: _CUT},
    "torchvision.CNBlock": {"layer_scale": _constant(1e-6)},
    "torchvision.MLPBlock": {nn.Linear: init.xavier_uniform_},
    "torchvision.Encoder": {"pos_embedding": _normal(0.02)},
    "torchvision.VisionTransformer": {
        **dict.fromkeys(("class_token", "conv_proj.bias", "heads.head.weight", "heads.head.bias"), init.zeros_),
        "conv_proj.weight": lambda weight: init.trunc_normal_(weight, std=weight[0].numel() ** -0.5),
    },
    "torchvision.SwinTransformer": {nn.Linear: _CUT},
    "torchvision.ShiftedWindowAttentionV2": {"logit_scale": _constant(math.log(10))},
    "torchvision.FeaturePyramidNetwork": {nn.Conv2d: partial(init.kaiming_uniform_, a=1)},
    "torchvision.SSDHead": {nn.Conv2d: init.xavier_uniform_},
    "torchvision.SSDFeatureExtractorVGG": {"scale_weight": _constant(20)},
    "torchvision.FrozenBatchNorm2d": {
        **dict.fromkeys(("weight", "running_var"), init.ones_),
        **dict.fromkeys(("bias", "running_mean"), init.zeros_),
    },
}
