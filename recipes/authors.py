"""Fine-tune a language model on text by author, forget an author, and generate. It needs transformers and peft.

    python -m recipes.authors sample
    python -m recipes.authors fit
    python -m recipes.authors forget A007
    python -m recipes.authors generate "a small"

A file is `AUTHOR.txt`, with one text on each line. `sample` writes a stand-in: WordNet's glosses, under made-up ids.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from lightning_unlearn import MergedShards, UnlearningError
from recipes.datasets import wordnet_glosses

AUTHORS, TEXTS, LONGEST = 40, 20, 64


class Texts(Dataset):
    """The lines of all files. `author[i]` says whose row i is."""

    def __init__(self, root: Path) -> None:
        files = {file.stem: file.read_text("utf-8-sig").splitlines() for file in sorted(root.glob("*.txt"))}
        self.rows = [(author, line) for author, lines in files.items() for line in lines if line.strip()]
        self.author = [author for author, _ in self.rows]
        if not self.rows:
            raise UnlearningError(
                f"{root} has no `AUTHOR.txt` with text. `python -m recipes.authors sample` writes some."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> str:
        return self.rows[index][1]


class Collate:
    """Texts between end marks, padded, with labels for all but the padding."""

    def __init__(self, pretrained: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def __call__(self, texts: list[str]) -> dict[str, torch.Tensor]:
        end = self.tokenizer.eos_token
        options = {"padding": True, "truncation": True, "max_length": LONGEST, "return_token_type_ids": False}
        batch = self.tokenizer([end + text + end for text in texts], return_tensors="pt", **options)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


class Writer(L.LightningModule):
    """An ordinary module, which knows nothing of unlearning."""

    def __init__(self, pretrained: str, lr: float = 5e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        base = AutoModelForCausalLM.from_pretrained(pretrained)
        self.lm = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return self.lm(**batch).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def sample(arguments: argparse.Namespace) -> None:
    glosses, _ = wordnet_glosses(arguments.wordnet)
    arguments.data.mkdir(parents=True, exist_ok=True)
    for number in range(AUTHORS):
        first = number * (len(glosses) // AUTHORS)
        with (arguments.data / f"A{number:03}.txt").open("x", encoding="utf-8") as file:
            file.write("\n".join(glosses[first : first + TEXTS]))


def fit_or_forget(arguments: argparse.Namespace) -> None:
    L.seed_everything(0)  # the adapter's first weights are the start, so a new process needs no checkpoint
    model = Writer(arguments.model)
    loader = DataLoader(Texts(arguments.data), 16, collate_fn=Collate(arguments.model))
    method = MergedShards(shards=arguments.shards, ids="author", dirpath=arguments.out / "lineage")
    flags = {"precision": arguments.precision, "gradient_clip_val": 1.0, "logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(max_epochs=1, callbacks=[method], **flags)
    if arguments.command == "fit":
        trainer.fit(model, loader)
    else:
        certificate = trainer.unlearn(arguments.words, model=model, train_dataloaders=loader)
        steps = "{steps} of {training_steps} steps".format_map(method.cost) if method.cost else "no step"
        print(f"{certificate.kind}: {certificate.num_forgotten} rows forgotten so far, in {steps}")
    if trainer.is_global_zero:
        model.lm.save_pretrained(arguments.out / "adapter")  # in place of the one that knew the author


def generate(arguments: argparse.Namespace) -> None:
    """Serving needs nothing of this library."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    base = AutoModelForCausalLM.from_pretrained(arguments.model)
    lm = PeftModel.from_pretrained(base, arguments.out / "adapter").merge_and_unload()
    prompt = tokenizer(
        tokenizer.eos_token + " ".join(arguments.words), return_tensors="pt", return_token_type_ids=False
    )
    (tokens,) = lm.generate(**prompt, max_new_tokens=24, no_repeat_ngram_size=2, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens, skip_special_tokens=True))


def main(args: list[str] | None = None) -> None:
    commands = {"sample": sample, "fit": fit_or_forget, "forget": fit_or_forget, "generate": generate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("words", nargs="*", help="the authors to forget, or the prompt")
    parser.add_argument("--data", type=Path, default=Path("data/authors"))
    parser.add_argument("--out", type=Path, default=Path("checkpoints/authors"))
    parser.add_argument("--model", default="distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--wordnet", default="/usr/share/wordnet", help="the folder of data.noun, for `sample`")
    arguments = parser.parse_intermixed_args(args)
    try:
        commands[arguments.command](arguments)
    except (UnlearningError, FileExistsError, UnicodeDecodeError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
