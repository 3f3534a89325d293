"""Langevin on a small CNN: what a request costs, and where ordinary retraining to the same accuracy is cheaper.

    python -m benchmarks.langevin_cnn --data FOLDER [--expected 1 10] [--rows 2 100]

Each request is a first one, at ε = 1 and δ = 1e-5. Retraining uses Adam, with neither clip nor noise, and stops once it
matches the unlearned model's test accuracy. Seconds are those of the processor, on one thread, without the evaluations.
The trainings are kept in `--work`, so the benchmark can be run in parts.
"""

import json
import shutil
import tempfile
import time
from itertools import chain, repeat
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset

from benchmarks.private_step import parser, quiet_trainer, small_cnn
from lightning_unlearn import Langevin, UnlearnableModule
from recipes.datasets import fashion_mnist

BATCH_SIZE, EPOCHS = 512, 5
# For each `expected_forget`: the learning rate, which has to fall as the noise rises, and the requests.
RUNS = {1: (2.0, (1, 2, 10)), 10: (0.5, (10,)), 100: (0.07, (100,)), 1000: (0.01, (1000,))}


def network():
    return UnlearnableModule(small_cnn().to(memory_format=torch.channels_last))  # its pooling is twice as fast


@torch.no_grad()
def accuracy(model, test):
    images, labels = test.tensors
    return 100 * (torch.cat([model(part) for part in images.split(500)]).argmax(dim=1) == labels).double().mean().item()


def retraining(rows, test, most_steps):
    """Yield the steps, seconds and test accuracy of ordinary training, at intervals of about a fifth."""
    model = network()
    optimizer, seconds, due = torch.optim.Adam(model.parameters(), 3e-3), 0.0, 1
    start = time.process_time()
    for step, (images, labels) in enumerate(chain.from_iterable(repeat(DataLoader(rows, 128, shuffle=True))), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if step >= due or step == most_steps:
            seconds, due = seconds + time.process_time() - start, 1.2 * step
            yield step, seconds, accuracy(model, test)
            start = time.process_time()
        if step == most_steps:
            return


def main():
    options = parser(__doc__)
    options.add_argument("--work", type=Path, default=Path("checkpoints/langevin"), help="folder for the trainings")
    options.add_argument("--expected", type=int, nargs="*", choices=RUNS, default=list(RUNS))
    options.add_argument("--rows", type=int, nargs="*", help="the requests' sizes, at most 1000")
    arguments = options.parse_args()
    train, test = fashion_mnist(arguments.data)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    order, loader, work = torch.randperm(len(train)), DataLoader(train, BATCH_SIZE), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    if not (path := work / "retraining.json").exists():
        rows = Subset(train, order[1000:].tolist())
        path.write_text(json.dumps(list(retraining(rows, test, EPOCHS * len(train) // 128))))
    curve = json.loads(path.read_text())
    print("Ordinary training: {} steps of 128 rows in {:.1f} s; accuracy {:.2f}".format(*curve[-1]), flush=True)

    for expected in arguments.expected:
        (lr, counts), trained = RUNS[expected], work / f"expected-{expected}"

        def trainer(folder, lr=lr, expected=expected):
            method = Langevin(epsilon=1.0, delta=1e-5, lr=lr, expected_forget=expected, dirpath=folder)
            return quiet_trainer(work, method, max_epochs=EPOCHS)

        with tempfile.TemporaryDirectory() as root:
            if not trained.exists():
                model, start = network(), time.process_time()
                trainer(Path(root, "new")).fit(model, loader)
                seconds = time.process_time() - start
                shutil.move(Path(root, "new"), trained)
                print(f"expected_forget={expected}: trained in {seconds:.1f} s; accuracy {accuracy(model, test):.2f}")
            for count in counts if arguments.rows is None else arguments.rows:
                folder = shutil.copytree(trained, Path(root, str(count)))
                model, start = network(), time.process_time()
                ran = trainer(folder).unlearn(order[:count], model=model, train_dataloaders=loader).parameters
                seconds, reached = time.process_time() - start, accuracy(model, test)
                step, took, _ = next((point for point in curve if point[2] >= reached), curve[-1])
                print(
                    f"  {count:>4} rows: σ = {ran['noise_multiplier']:.3g}, {ran['steps']} of {ran['train_steps']} "
                    f"steps in {seconds:.2f} s; accuracy {reached:.2f}; retraining {step} steps in {took:.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
