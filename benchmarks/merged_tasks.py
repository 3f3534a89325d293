"""The two tasks on which MergedShards is compared with one adapter: their rows, their modules and their scores."""

from pathlib import Path

import lightning as L
import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from recipes.datasets import wordnet_glosses

LONGEST, GROUP, PEOPLE = 12, 20, 600  # tokens of a gloss, glosses of a person, people in training


class Glosses(Dataset):
    """Pairs of tokens and a class. `person[i]` says whose row i is."""

    def __init__(self, rows, people):
        self.rows, self.person = rows, people

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Adapted(L.LightningModule):
    """A bfloat16 base under a float32 LoRA of rank 8, trained by AdamW on a linear schedule.

    A new head learns at `head` times the adapter's `rate`, and `beta` is Adam's second.
    """

    def configure_optimizers(self):
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        adapter, head = ([t for name, t in trainable.items() if ("lora_" in name) == lora] for lora in (True, False))
        groups = [{"params": adapter}, {"params": head, "lr": self.hparams.rate * self.hparams.head}]
        optimizer = torch.optim.AdamW(groups, self.hparams.rate, (0.9, self.hparams.beta))
        steps = self.trainer.estimated_stepping_batches
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch), batch["labels"])


class Writer(Adapted):
    """distilgpt2, scored by its loss on each next token and the end. A batch is one sequence without padding."""

    name, pretrained, held_out = "language model", "distilgpt2", {"validation": 384, "test": 768}

    def __init__(self, rate, head, beta):
        super().__init__()
        self.save_hyperparameters()
        # The same functions as by default, on kernels that are quicker on a CPU.
        quick = {"attn_implementation": "eager", "activation_function": "gelu_pytorch_tanh"}
        base = AutoModelForCausalLM.from_pretrained(self.pretrained, **quick)
        # Its logits lie near −100, where bfloat16 is coarse. Centring them leaves the probabilities as they are.
        base.lm_head.weight = nn.Parameter(base.lm_head.weight - base.lm_head.weight.mean(0))
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.lm = get_peft_model(base.bfloat16(), lora)

    def forward(self, batch):
        return self.lm(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits[0]

    def log_probabilities(self, batch):
        return -F.cross_entropy(self(batch).float(), batch["labels"], reduction="none")

    @staticmethod
    def score(log_probabilities, rows):
        return -log_probabilities.mean().item()

    @staticmethod
    def collate(rows, end=50256):
        return {
            "input_ids": torch.tensor([[token for tokens, _ in rows for token in tokens]]),
            "position_ids": torch.tensor([[place for tokens, _ in rows for place in range(len(tokens))]]),
            "labels": torch.tensor([token for tokens, _ in rows for token in (*tokens[1:], end)]),
        }


class Classifier(Adapted):
    """MiniLM under a new linear head, scored by its error, in percent, on the lexicographers' 26 classes."""

    name, pretrained = "classifier", "sentence-transformers/all-MiniLM-L6-v2"
    held_out = {"validation": 2000, "test": 2000}  # noqa: RUF012

    def __init__(self, rate, head, beta):
        super().__init__()
        self.save_hyperparameters()
        options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "add_pooling_layer": False}
        base = AutoModel.from_pretrained(self.pretrained, **options)
        self.encoder = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"]))
        self.head = nn.Linear(base.config.hidden_size, 26)

    def forward(self, batch):
        mask = batch["input_ids"] != 0
        tokens = self.encoder(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def log_probabilities(self, batch):
        return self(batch).float().log_softmax(1)

    @staticmethod
    def score(log_probabilities, rows):
        return 100 * (log_probabilities.argmax(1) != torch.tensor([label for _, label in rows])).float().mean().item()

    @staticmethod
    def collate(rows):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens, _ in rows], batch_first=True)
        return {"input_ids": tokens, "labels": torch.tensor([label for _, label in rows])}


TASKS = {"lm": Writer, "classifier": Classifier}


class Data:
    """The noun glosses of at most `LONGEST` tokens. Held-out rows are drawn from people outside the training set."""

    def __init__(self, task, folder: Path):
        glosses, labels = wordnet_glosses(folder)
        tokenizer, self.task = AutoTokenizer.from_pretrained(task.pretrained), task
        longest = LONGEST + tokenizer.num_special_tokens_to_add()
        pairs = zip(tokenizer(glosses)["input_ids"], labels.tolist(), strict=True)
        self._rows = [(tokens, label) for tokens, label in pairs if len(tokens) <= longest]
        draw = np.random.default_rng(0)
        groups = draw.permutation(len(self._rows) // GROUP)[:, None] * GROUP + np.arange(GROUP)
        self._train, others = groups[:PEOPLE], draw.permutation(groups[PEOPLE:].ravel())
        sizes = task.held_out
        picked = {"validation": others[: sizes["validation"]], "test": others[-sizes["test"] :]}
        self.held_out = {
            name: sorted((self._rows[row] for row in rows), key=lambda row: len(row[0]))
            for name, rows in picked.items()
        }

    def loader(self, batch_size, people=PEOPLE, mixed=False):
        """With `mixed`, the same rows are dealt to the people at random."""
        rows = self._train[:people].ravel()
        owners = np.random.default_rng(0).permutation(rows) if mixed else rows
        glosses = Glosses([self._rows[row] for row in rows], [f"person-{row // GROUP}" for row in owners])
        return DataLoader(glosses, batch_size, shuffle=True, collate_fn=self.task.collate)

    @torch.no_grad()
    def log_probabilities(self, model, split):
        batches = DataLoader(self.held_out[split], 24 if self.task is Writer else 128, collate_fn=self.task.collate)
        with torch.autocast("cpu", torch.bfloat16):
            return torch.cat([model.log_probabilities(batch) for batch in batches])

    def score(self, log_probabilities, split):
        """Lower is better."""
        return self.task.score(log_probabilities, self.held_out[split])
