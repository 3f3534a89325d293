"""What a user would do without a frozen backbone: fine-tune every weight, and do it again at each deletion.

    python -m benchmarks.fine_tuning images --data FOLDER
    python -m benchmarks.fine_tuning glosses

A short pilot picks the learning rate on the validation split. The results go to fine-tuning.json in --work, and are not
measured twice. A run is saved after each epoch and call, and the next call goes on. Its time is the training steps'.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.clock import now
from benchmarks.fine_tuning_tasks import TASKS, parser


class FineTuning:
    """AdamW on one cycle, over a pretrained backbone and a new linear layer."""

    def __init__(self, task: Any, rows: Tensor, rate: float, epochs: int, bfloat16: bool) -> None:
        torch.manual_seed(0)
        self.task, self.rows, self.bfloat16 = task, rows, bfloat16
        self.seconds, self.timed_steps, self.random = 0.0, 0, torch.get_rng_state()
        self.model = nn.ModuleDict({"backbone": task.backbone(), "head": nn.Linear(task.width, task.num_classes)})
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, weight_decay=0.05, fused=True)
        self.per_epoch = math.ceil(len(rows) / task.batch_size)
        self.steps = epochs * self.per_epoch
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, rate, self.steps, pct_start=0.2)

    def logits(self, rows: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self.bfloat16):
            features = self.task.embed(self.model["backbone"], self.task.inputs(rows))
        return self.model["head"](features.float())

    @property
    def step(self) -> int:
        return self.schedule.last_epoch

    def train(self, seconds: float = math.inf, timed: bool = True) -> None:
        """Go on to the end of the epoch, or for at most that long."""
        epoch, done = divmod(self.step, self.per_epoch)
        torch.manual_seed(epoch)
        start, batches = now(), list(self.task.batches(self.rows, shuffle=True))
        if done:
            torch.set_rng_state(self.random)
        self.model.train()
        for rows in batches[done:]:
            self.optimizer.zero_grad()
            F.cross_entropy(self.logits(rows), self.task.labels[rows], label_smoothing=0.1).backward()
            self.optimizer.step()
            self.schedule.step()
            self.timed_steps += timed
            if now() - start > seconds:
                break
        self.seconds += timed * (now() - start)
        self.random = torch.get_rng_state()

    @torch.no_grad()
    def accuracy(self, rows: Tensor) -> float:
        self.model.eval()
        hits = [self.logits(batch).argmax(dim=1) == self.task.labels[batch] for batch in self.task.batches(rows)]
        return 100 * float(torch.cat(hits).double().mean())

    def save(self, path: Path) -> None:
        states = [part.state_dict() for part in (self.model, self.optimizer, self.schedule)]
        torch.save([self.seconds, self.timed_steps, self.random, *states], path)

    def load(self, path: Path) -> None:
        self.seconds, self.timed_steps, self.random, *states = torch.load(path, weights_only=True)
        for part, state in zip((self.model, self.optimizer, self.schedule), states, strict=True):
            part.load_state_dict(state)


def results(work: Path) -> dict[str, Any]:
    """What has been measured so far, by task."""
    path = work / "fine-tuning.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(work: Path, name: str, found: dict[str, Any]) -> None:
    work.mkdir(parents=True, exist_ok=True)
    (work / "fine-tuning.json").write_text(json.dumps(results(work) | {name: found}, indent=2))
    print(name, found, flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--epochs", type=int, default=3)
    options.add_argument("--seconds", type=float, default=math.inf, help="to train in this call; 0 runs the pilot")
    options.add_argument("--untimed", action="store_true", help="on a busy machine: count steps at the others' pace")
    arguments = options.parse_args()
    name, work, bfloat16 = arguments.task, arguments.work, not arguments.float32
    task, found = TASKS[name](arguments), results(work).get(name, {"pilot": {}})
    for rate in task.rates:
        if str(rate) not in found["pilot"]:
            pilot = FineTuning(task, task.splits["pilot"][: task.pilot_rows], rate, 1, bfloat16)
            pilot.train()
            found["pilot"][str(rate)] = round(pilot.accuracy(task.splits["validation"][:2000]), 2)
            record(work, name, found)
    if "accuracy" in found:
        return print(name, found)

    # A short run favours large rates, so take the least within a point, the pilot's standard error, of the best.
    rate = min(float(rate) for rate, score in found["pilot"].items() if score >= max(found["pilot"].values()) - 1)
    saved = work / f"fine-tuning-{name}.pt"
    run = FineTuning(task, task.splits["train"], rate, arguments.epochs, bfloat16)
    if saved.exists():
        run.load(saved)
    end = now() + arguments.seconds
    while run.step < run.steps and now() < end:
        run.train(end - now(), timed=not arguments.untimed)
        run.save(saved)
        print(f"step {run.step} of {run.steps}; {run.timed_steps} timed, in {run.seconds:.1f} s", flush=True)
    if run.step == run.steps:
        found |= {"rate": rate, "bfloat16": bfloat16, "steps": run.steps, "timed_steps": run.timed_steps}
        found |= {"seconds": run.seconds * run.steps / run.timed_steps} if run.timed_steps else {}
        record(work, name, found | {"accuracy": round(run.accuracy(task.splits["test"]), 2)})


if __name__ == "__main__":
    main()
