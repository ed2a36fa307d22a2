"""Holds published tokenizers to `tokenizers`, to transformers, and to the encodings recorded with them."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizer_oracle import ask, assert_matches, encode
from tokenizers import Tokenizer, models, trainers
from tokenizers.pre_tokenizers import ByteLevel

CORPUS_TOKENIZERS = ["falcon", "llama-2", "mistral-v0.3", "phi-2"]
HUB_TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROSE = ["Hello, world!", "It's 42 degrees in Zürich.\n\nBring 🦙 and 水.", "def f(x):\n    return x"]


def load(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def vector_texts(corpus, name):
    path = corpus / f"tokenizers/vectors/ggml-vocab-{name}.gguf.inp"
    return path.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]


def assert_matches_transformers(build_dir, folder):
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained(folder)
    assert encode(build_dir, folder, PROSE, True) == [auto.encode(text) for text in PROSE]
    # transformers rebuilds these two stages from the class name. Tessera keeps the file's: see docs/tokenizers.md.
    oracle, published = auto.backend_tokenizer, load(folder)
    oracle.normalizer, oracle.pre_tokenizer = published.normalizer, published.pre_tokenizer
    assert_matches(build_dir, folder, oracle)


@pytest.fixture(scope="module")
def texts(corpus):
    books = [path.read_bytes().decode() for path in sorted((corpus / "text").glob("*.txt"))]
    assert books
    return books + vector_texts(corpus, "llama-bpe") + vector_texts(corpus, "qwen2")


@pytest.mark.parametrize("name", CORPUS_TOKENIZERS)
def test_corpus_tokenizer_matches_tokenizers(build_dir, corpus, texts, name):
    folder = corpus / "tokenizers" / name
    assert_matches(build_dir, folder, load(folder), texts)


@pytest.mark.parametrize("name", ["llama-2", "phi-2"])
def test_corpus_tokenizer_with_a_config_matches_transformers(build_dir, corpus, name):
    assert_matches_transformers(build_dir, corpus / "tokenizers" / name)


@pytest.mark.parametrize(("name", "vectors"), [("falcon", "falcon"), ("llama-2", "llama-spm")])
def test_recorded_vectors(build_dir, corpus, name, vectors):
    assert_gives_vectors(build_dir, corpus, corpus / "tokenizers" / name, vectors)


def assert_gives_vectors(build_dir, corpus, folder, name):
    lines = (corpus / f"tokenizers/vectors/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert encode(build_dir, folder, vector_texts(corpus, name), False) == [[*map(int, ids.split())] for ids in lines]


def test_recorded_mistral_encodings(build_dir, corpus):
    folder = corpus / "tokenizers/mistral-v0.3"
    entries = json.loads((folder / "encodings.json").read_text())["entries"]
    texts = [entry["text"] for entry in entries]
    assert encode(build_dir, folder, texts, False) == [entry["ids"] for entry in entries]
    assert encode(build_dir, folder, texts, True) == [entry["ids_special"] for entry in entries]
    answers = ask(build_dir, folder, [{"ids": e["ids"], "prompt": [], "skip_special_tokens": False} for e in entries])
    assert [answer["text"] for answer in answers] == [entry["decode"] for entry in entries]


@pytest.mark.parametrize(("name", "config"), [("llama-3", "Llama-3.2-3B-Instruct"), ("qwen2", "Qwen3-8B")])
def test_published_pipeline_on_a_trained_vocabulary(build_dir, corpus, texts, tmp_path, name, config):
    from transformers import AutoTokenizer

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    trained.train_from_iterator([line for text in texts for line in text.splitlines(True)[:500]], trainer)
    spec = json.loads(trained.to_str())
    parts = json.loads((corpus / f"tokenizers/parts/{name}.json").read_text().replace("128000", "3000"))
    parts["model"].update(vocab=spec["model"]["vocab"], merges=spec["model"]["merges"])
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec | parts))
    shutil.copy(corpus / "configs" / config / "tokenizer_config.json", tmp_path)
    assert_matches(build_dir, tmp_path, AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer, texts)


def test_llama_2_streams_whole_characters_and_keeps_spaces(build_dir, corpus):
    folder = corpus / "tokenizers/llama-2"
    [ids] = encode(build_dir, folder, ["Hi there 🦙"], True)
    [answer] = ask(build_dir, folder, [{"ids": ids, "prompt": [], "skip_special_tokens": True}])
    assert answer["chunks"] == ["", "Hi", " there", " ", "", "", "", "🦙", ""]


def download(model):
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(model, name) for name in ("tokenizer.json", "tokenizer_config.json", "config.json")]
    return Path(paths[0]).parent


@pytest.mark.hub
@pytest.mark.parametrize("model", HUB_TOKENIZERS)
def test_hub_tokenizer(build_dir, model):
    folder = download(model)
    assert_matches(build_dir, folder, load(folder))
    assert_matches_transformers(build_dir, folder)


@pytest.mark.hub
def test_recorded_gpt2_vectors(build_dir, corpus):
    assert_gives_vectors(build_dir, corpus, download("openai-community/gpt2"), "gpt-2")
