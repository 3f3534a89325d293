"""Time and memory of one clip, decay and noise update at ResNet-50's size, beside Opacus's noise and an SGD step.

python -m benchmarks.update [--device cuda] [--threads 2]
"""

import argparse
import ctypes
import statistics
import time
from pathlib import Path

import torch
import torchvision
from opacus.optimizers import DPOptimizer

from lightning_unlearn.mechanisms.noise import describe_generator, new_key
from lightning_unlearn.methods.anchored.noisy_descent import NoisyDescent


def parameters_with_gradients(model, device):
    parameters = list(torchvision.models.get_model(model).to(device).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def ours(parameters):
    anchor = [torch.randn_like(parameter) for parameter in parameters]
    settings = {"model_clip": 1.0, "grad_clip": 1.0, "lr": 0.01, "weight_decay": 0.1, "noise_scale": 0.01}
    return NoisyDescent(parameters, anchor, key=new_key(), **settings).step


def opacus(parameters):
    """Opacus's default, non-cryptographic noise and a plain SGD step. Its clipping is left out, in its favour."""
    sgd = torch.optim.SGD(parameters, lr=0.01, weight_decay=0.1)
    optimizer = DPOptimizer(sgd, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=1)
    sums = [parameter.grad.clone() for parameter in parameters]

    def step():
        for parameter, total in zip(parameters, sums, strict=True):
            parameter.summed_grad = total.detach()  # a new tensor object: Opacus marks those that it has used
        optimizer.add_noise()
        sgd.step()

    return step


def seconds(step, device):
    start = time.perf_counter()
    step()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def peak_extra_bytes(work, device):
    """How far memory rises during `work`: the allocator's peak on CUDA, else the resident size (Linux only)."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide part of the rise
    Path("/proc/self/clear_refs").write_text("5")  # restart the high-water mark
    before = peak()
    work()
    return peak() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", default="resnet50", help="a torchvision model's name")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(arguments.threads)

    parameters = parameters_with_gradients(arguments.model, device)
    count = sum(parameter.numel() for parameter in parameters)
    print(f"{arguments.model}: {count:,} parameters on {device}, {arguments.threads} threads")
    print(f"noise: {describe_generator(device)}")

    def build_and_step():
        step = ours(parameters)
        for _ in range(3):
            step()

    if device.type == "cuda" or Path("/proc/self/clear_refs").exists():
        extra = peak_extra_bytes(build_and_step, device)
        print(f"peak extra memory, anchor included: {extra / 1e6:.0f} MB = {extra / (4 * count):.2f} float32 copies")

    steps = {
        "NoisyDescent": ours(parameters),
        "Opacus + SGD": opacus(parameters_with_gradients(arguments.model, device)),
    }
    times = {name: [] for name in steps}
    for _ in range(arguments.repeats + 1):  # in turns, so that both meet the same machine
        for name, step in steps.items():
            times[name].append(seconds(step, device))
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    for name, values in times.items():
        print(
            f"{name}: median {medians[name] * 1e3:.0f} ms ({min(values[1:]) * 1e3:.0f} to {max(values[1:]) * 1e3:.0f})"
        )
    print(f"ratio: {medians['NoisyDescent'] / medians['Opacus + SGD']:.2f}")


if __name__ == "__main__":
    main()
