"""The recipe on a language model that is made here."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from recipes import authors

WORDS = ["<end>", "a", "small", "bird", "stone", "river"]


@pytest.mark.filterwarnings("error:.*stored stages again", "ignore:fan_in_fan_out")
def test_an_author_is_forgotten_and_the_model_generates(capsys):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained("tiny")
    config = GPT2Config(vocab_size=len(WORDS), n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("texts").mkdir()
    for word in WORDS[3:]:
        Path("texts", f"{word}.txt").write_text(f"a small {word}\n\n" * 20)

    def run(*words, out="first"):
        authors.main([*words, "--model", "tiny", "--data", "texts", "--shards", "2", "--out", out])
        return Path(out, "adapter", "adapter_model.safetensors").read_bytes()

    before = run("fit")
    Path("texts/bird.txt").unlink()
    assert before != run("forget", "bird") == run("fit", out="fresh")
    assert "exact: 20 rows forgotten" in capsys.readouterr().out
    run("generate", "a small")
    assert capsys.readouterr().out.startswith("a small")
    with pytest.raises(SystemExit, match="never trained on"):
        run("forget", "nobody")
