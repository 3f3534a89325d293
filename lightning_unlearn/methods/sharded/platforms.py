"""Where a stage ran, as far as that changes its bits."""

from typing import Any

import torch

from lightning_unlearn.errors import first_few

Platform = dict[str, Any]

_LABELS = {
    "device": "device",
    "threads": "number of threads",
    "workers": "use of loader workers",
    "matmul": "matmul precision",
    "convolutions": "precision of convolutions and recurrent layers (TF32)",
    "cudnn": "release of cuDNN",
    "torch": "release of torch",
}
_FORMAT_1 = {
    "device": "device",
    "number of threads": "threads",
    "use of loader workers": "workers",
    "release of torch": "torch",
    "kernels repeat": "kernels_repeat",
    "batches repeat": "batches_repeat",
    "seeded start": "start",
}


def platform_of(device: torch.device) -> Platform:
    """The device and torch's settings, as they stand."""
    on_host, on_cuda = device.type == "cpu", device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_cuda else device.type
    matmul, convolutions = _float32_precisions(on_host)
    return {
        "device": torch.backends.cpu.get_cpu_capability() if on_host else name,
        "threads": torch.get_num_threads() if on_host else None,
        "matmul": matmul,
        "convolutions": convolutions,
        "cudnn": torch.backends.cudnn.version() if on_cuda and torch.backends.cudnn.enabled else None,
        "torch": str(torch.__version__),
    }


def migrated(platform: Platform) -> Platform:
    """A platform of format 1 in today's terms. That recorded neither cuDNN nor the rows' contents."""
    on_host = platform["number of threads"] is not None
    unknown = {} if on_host else dict.fromkeys(("convolutions", "cudnn"), "unknown")
    known = {new: platform[old] for old, new in _FORMAT_1.items() if old in platform}
    if "matmul precision" in platform:
        known["matmul"] = _matmul(platform["matmul precision"], on_host)
    return {"convolutions": "ieee ieee", "cudnn": None, "unrecorded": True} | unknown | known


def caveats(platforms: list[Platform]) -> list[str]:
    """Why a fresh fit might not give the very bits of stages that ran on these."""
    sentences = []
    if not all(platform["kernels_repeat"] for platform in platforms):
        sentences.append(
            "Some stages ran on kernels that are not deterministic, so a fresh fit matches this model in "
            "distribution, not bit for bit. `Trainer(deterministic=True)` selects deterministic ones."
        )
    if any(platform.get("compiled") for platform in platforms):
        sentences.append(
            "Some stages ran under `torch.compile`, which picks its kernels by the shapes that the process has met, so "
            "a fresh fit matches this model in distribution, not bit for bit."
        )
    if not all(platform["batches_repeat"] for platform in platforms):
        sentences.append(
            "The data set gives different batches under the same seed, so a fresh fit does not match this model "
            "bit for bit. Its randomness is taken to be independent of the forgotten rows."
        )
    if unsteady := sorted({name for platform in platforms for name in platform.get("unsteady", ())}):
        sentences.append(
            f"Under the same seed, the members do not always find the same {first_few(unsteady)}, so a fresh fit may "
            "not match this model bit for bit. That is taken to be independent of the forgotten rows."
        )
    if mixed := [label for name, label in _LABELS.items() if len({p[name] for p in platforms if name in p}) > 1]:
        sentences.append(
            f"The stages did not all run with the same {' and '.join(mixed)}, so a fresh fit does not match this "
            "model bit for bit. None of them saw a forgotten row."
        )
    return sentences


def _float32_precisions(on_host: bool) -> tuple[str, str]:
    """Of matrix products, and of convolutions and recurrent layers."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9. Since, the old getters raise after the new setters
        layers = "tf32 tf32" if backends.cudnn.allow_tf32 and not on_host else "ieee ieee"
        return _matmul(torch.get_float32_matmul_precision(), on_host), layers
    products, kernels = (backends.mkldnn, backends.mkldnn) if on_host else (backends.cuda, backends.cudnn)
    matmul, *rest = (op.fp32_precision.replace("none", "ieee") for op in (products.matmul, kernels.conv, kernels.rnn))
    return matmul, " ".join(rest)


def _matmul(level: str, on_host: bool) -> str:
    return {"highest": "ieee", "high": "tf32", "medium": "bf16" if on_host else "tf32"}[level]
