"""Drivers on small vocabularies of both kinds, trained here so that no download is needed."""

import json
import string

import pytest
from grammar_support import Driver
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_TOKENS = ["<|end|>", "<|stop|>"]
SPECIAL_TOKENS = [*END_TOKENS, "<|user|>", "[CALLS]", "[THINK]", "[/THINK]"]
VALUE = {"name": "café 中文 🦙", "id": [0, 12, -3.5e7], "ok": True, "no": False, "x": None, "a": {"b": 'say "hi"\n'}}
TEXTS = [
    *(json.dumps(VALUE, indent=indent, ensure_ascii=False) for indent in (None, 2)),
    json.dumps(VALUE, separators=(",", ":")),
    "<think>\nthe quick brown fox, 2024-02-29</think>\n\n<parameter=city>\nParis\n</parameter>\n",
]


def train(tokenizer, alphabet):
    """Nothing splits the texts first, so tokens straddle quotes, brackets, markers and characters."""
    pieces = [text[start : start + 6] for text in TEXTS for start in range(len(text))]
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)


def start(build_dir, folder, tokenizer):
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    driver = Driver(build_dir, folder, END_TOKENS)
    yield driver
    driver.close()


@pytest.fixture(scope="session")
def grammars(build_dir, tmp_path_factory):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, pre_tokenizers.ByteLevel.alphabet())
    yield from start(build_dir, tmp_path_factory.mktemp("byte_level"), tokenizer)


@pytest.fixture(scope="session")
def wide_grammars(build_dir, tmp_path_factory):
    """So many tokens may stand in a string that they are not tried one by one, as with a published vocabulary."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for a in string.ascii_letters + '"\\,' for b in string.ascii_letters + '",:{}[]']
    tokens = alphabet + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    yield from start(build_dir, tmp_path_factory.mktemp("wide"), tokenizer)


@pytest.fixture(scope="session")
def byte_fallback_grammars(build_dir, tmp_path_factory):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a", "é"]
    model = models.BPE({token: i for i, token in enumerate(tokens)}, [("▁", "a")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    yield from start(build_dir, tmp_path_factory.mktemp("byte_fallback"), tokenizer)
