"""MergedShards on transformers as users write them, built small from their configs."""

import lightning as L
import pytest
import timm
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader

from tests.methods.sharded.common import bits, cost, placed, stage_files, without
from tests.methods.sharded.merging import fit, started, trainer

pytestmark = pytest.mark.filterwarnings("error:.*stored stages again")
PEOPLE = [name for shard in range(2) for part in (0, 2) for name in placed(shard, part)[:2]]


class Texts(list):
    def __init__(self, names):
        self.names = [name for name in names for _ in range(2)]
        super().__init__([*name.encode(), *[7] * (at % 2)] for at, name in enumerate(self.names))


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0}


class Tuned(L.LightningModule):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Writer(Tuned):
    def __init__(self):
        super().__init__()
        config = transformers.GPT2Config(
            vocab_size=4096, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
        self.lm = get_peft_model(transformers.GPT2LMHeadModel(config), lora)

    def training_step(self, batch, batch_idx):
        return self.lm(**batch, labels=batch["input_ids"]).loss


class TiedWriter(Writer):
    def __init__(self):
        super().__init__()
        self.lm = self.lm.unload().requires_grad_(True)


class Classifier(Tuned):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=128, **sizes))
        self.bert = get_peft_model(bert, LoraConfig(task_type="SEQ_CLS", r=2))

    def training_step(self, batch, batch_idx):
        return self.bert(**batch, labels=batch["input_ids"][:, 1] % 2).loss


class Vision(Tuned):
    def __init__(self):
        super().__init__()
        self.vit = timm.models.VisionTransformer(4, 2, 1, 2, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.2)

    def training_step(self, batch, batch_idx):
        digits = batch["input_ids"][:, 1]
        return nn.functional.cross_entropy(self.vit(torch.randn(len(digits), 1, 4, 4)), digits % 2)


def loader(names=PEOPLE):
    return DataLoader(Texts(names), 3, shuffle=True, collate_fn=collate)


@pytest.mark.parametrize(
    ("factory", "precision"), [(TiedWriter, "32-true"), (Classifier, "bf16-true"), (Vision, "32-true")]
)
def test_a_request_equals_a_fresh_fit(tmp_path, factory, precision):
    options = {"factory": factory, "merged": {"slices": 1}, "precision": precision}
    model, fitted = fit(tmp_path / "a", loader(), **options)
    before = bits(model)
    fitted.unlearn(gone := placed(0, names=PEOPLE)[:1])
    assert cost(fitted)["stages"] == 1
    assert before != bits(model) == bits(fit(tmp_path / "b", loader(without(gone, PEOPLE)), **options)[0])


def test_a_language_model_in_use_forgets_and_its_base_is_stored_once(tmp_path):
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    model, fitted = fit(tmp_path / "a", loader(), Writer, callbacks=[ModelCheckpoint(tmp_path, "mine")], **options)
    model.eval().lm.generation_config.temperature = 0.7
    model.lm.generate(input_ids=torch.tensor([[5]]), max_new_tokens=2, do_sample=True, pad_token_id=0)
    model.lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    gone = [placed(shard, 2, PEOPLE)[0] for shard in range(2)]
    fitted.unlearn(gone[:1])
    assert cost(fitted)["stages"] == 1 and not model.training

    later, again = trainer(tmp_path / "a", **options), started(Writer)
    certificate = later.unlearn(gone[1:], model=again, train_dataloaders=loader(), ckpt_path=tmp_path / "mine.ckpt")
    assert cost(later)["stages"] == 1 and certificate.parameters["bit_identical"]
    assert bits(again) == bits(fit(tmp_path / "b", loader(without(gone, PEOPLE)), Writer, **options)[0])

    base = sum(tensor.nbytes for tensor in model.parameters() if not tensor.requires_grad)
    sizes = [path.stat().st_size for path in (tmp_path / "a" / "lineage").rglob("*") if path.is_file()]
    assert base < sum(sizes) < 1.5 * base
    for path in stage_files(tmp_path / "a").values():
        assert all("lora_" in name for name in torch.load(path)["snapshot"]["weights"])


def test_another_attention_kernel_is_another_start(tmp_path):
    model, fitted = fit(tmp_path, loader(), Classifier, {"slices": 1})
    model.bert.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match=r"trains 1 stored stages again.*config"):
        fitted.unlearn(PEOPLE[:1])
