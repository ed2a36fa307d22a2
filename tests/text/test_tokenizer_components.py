"""Holds each component of tokenizer.json to `tokenizers`, on small tokenizers trained here."""

import json

import pytest
from tokenizer_oracle import EDGE_TEXTS, assert_matches, random_texts
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def train(pre_tokenizer, alphabet=(), **options):
    """Trained on whole texts, so that merges cross every boundary that a wrong split would move."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False, **options)
    tokenizer.train_from_iterator(EDGE_TEXTS + random_texts(1, 300, []), trainer)
    return tokenizer.to_str()


def marking_words(pre_tokenizer):
    """Gives each word a prefix, so that every boundary shows in the ids."""
    return pre.Sequence([pre_tokenizer, pre.Metaspace("§", split=False), BYTES])


@pytest.fixture(scope="module")
def byte_level_json():
    return train(BYTES, pre.ByteLevel.alphabet(), vocab_size=4000)


@pytest.fixture(scope="module")
def characters_json():
    return train(pre.Metaspace(split=False), vocab_size=700, limit_alphabet=200)


@pytest.fixture
def byte_level(byte_level_json):
    tokenizer = Tokenizer.from_str(byte_level_json)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


@pytest.fixture
def characters(characters_json):
    def make(extra_tokens=BYTE_TOKENS, **model):
        spec = json.loads(characters_json)
        vocabulary = spec["model"]["vocab"]
        for token in ["<unk>", *extra_tokens]:
            vocabulary.setdefault(token, len(vocabulary))
        spec["model"].update({"unk_token": "<unk>", "byte_fallback": True, **model})
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.add_special_tokens(["<s>", "</s>"])
        return tokenizer

    return make


@pytest.fixture
def check(build_dir, tmp_path):
    def compare(tokenizer, edit=lambda spec: None):
        spec = json.loads(tokenizer.to_str())
        edit(spec)
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
        assert_matches(build_dir, tmp_path, Tokenizer.from_str(json.dumps(spec)))

    return compare


@pytest.mark.parametrize(
    "normalizer",
    [
        normalizers.NFC(),
        normalizers.NFD(),
        normalizers.NFKC(),
        normalizers.NFKD(),
        normalizers.Lowercase(),
        normalizers.Strip(left=True, right=False),
        normalizers.Replace(Regex(" {2,}"), " "),
        normalizers.Sequence([]),
        normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁"), normalizers.Replace(".", "$0")]),
    ],
    ids=str,
)
def test_normalizer(check, byte_level, normalizer):
    byte_level.normalizer = normalizer
    check(byte_level)


@pytest.mark.parametrize(
    "regex",
    [
        r"\w+",
        r"[\w]+|\W\W",
        r"\b",
        r"\s+$|^\S",
        r"\p{Han}+|[\p{Hiragana}\p{Katakana}]+|\p{^Latin}{3}",
        r"\p{N}{1,3}+|(?:ing){2}?e|[a-z]{,2}g",
        r" ?[^(\s|[.,!?…。，、।۔،])]+",
        r"\d{1,3}(?=(?:\d{3})*\b)",
        r"(?i)the|[\u4e00-\u9fa5\x{3042}\x21\v-]+|{.",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'re)?|\s*[\r\n]+",
        r" ?[\p{P}\p{S}]+[\r\n]*|\s+(?!\S)",
        r"e*",
    ],
)
def test_regular_expression_matches_what_oniguruma_matches(check, byte_level, regex):
    byte_level.pre_tokenizer = marking_words(pre.Split(Regex(regex), "removed"))
    check(byte_level)


@pytest.mark.parametrize(
    "pre_tokenizer",
    [
        *(pre.Split(Regex(r"\s|\d*"), behavior) for behavior in BEHAVIORS),
        *(pre.Split(" ", behavior, invert) for behavior in BEHAVIORS for invert in (False, True)),
        pre.Punctuation(),
        pre.Punctuation("contiguous"),
        pre.Digits(individual_digits=True),
        pre.Digits(individual_digits=False),
        pre.Whitespace(),
        pre.WhitespaceSplit(),
    ],
    ids=str,
)
def test_split(check, byte_level, pre_tokenizer):
    byte_level.pre_tokenizer = marking_words(pre_tokenizer)
    check(byte_level)


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_byte_level(check, byte_level, add_prefix_space):
    byte_level.pre_tokenizer = pre.Sequence([pre.ByteLevel(add_prefix_space=add_prefix_space), pre.Digits()])
    check(byte_level)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(check, characters, scheme, split):
    tokenizer = characters()
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split("\n", "removed"), pre.Metaspace("▁", scheme, split)])
    tokenizer.decoder = decoders.Metaspace("▁", scheme, split)
    check(tokenizer)


def test_metaspace_in_its_older_spelling(check, characters):
    old = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    check(characters(), lambda spec: spec.update(pre_tokenizer=old, decoder=old))


@pytest.mark.parametrize("strip", [0, 1])
def test_byte_fallback_decoder(check, characters, strip):
    tokenizer = characters()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", strip, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    check(tokenizer)


@pytest.mark.parametrize(
    "model",
    [
        {"byte_fallback": False, "fuse_unk": False},
        {"byte_fallback": False, "fuse_unk": True},
        {"byte_fallback": False, "unk_token": None},
        {"byte_fallback": True, "fuse_unk": True},
    ],
    ids=str,
)
def test_characters_outside_the_vocabulary(check, characters, model):
    check(characters(BYTE_TOKENS[:0xE0], **model))


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_shuffled_merges_spelled_as_strings(check, byte_level, ignore_merges):
    def edit(spec):
        merges = [" ".join(pair) for pair in spec["model"]["merges"]]
        spec["model"].update(merges=merges[::-2] + merges[:50], ignore_merges=ignore_merges)

    byte_level.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    check(byte_level, edit)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_added_tokens(check, byte_level, flag, normalized):
    byte_level.normalizer = normalizers.Lowercase()
    byte_level.add_tokens([AddedToken(text, normalized=normalized, **{flag: True}) for text in ["<a>", "The", "é b"]])
    byte_level.add_tokens([AddedToken(text, normalized=normalized) for text in ["<a>>", "a>", "\t", "ing"]])
    check(byte_level)


def test_added_tokens_are_numbered_in_order(check, byte_level):
    check(byte_level, lambda spec: spec["added_tokens"][-1].update(id=9000))


def test_post_processor(check, byte_level):
    ids = [byte_level.token_to_id(token) for token in ("<s>", "</s>")]
    specials = [("<s>", ids[0]), {"id": "both", "ids": ids, "tokens": ["<s>", "</s>"]}]
    template = processors.TemplateProcessing(single="<s> $A both", special_tokens=specials)
    byte_level.post_processor = processors.Sequence([processors.ByteLevel(), template])
    check(byte_level)


ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>"}
FILES_BESIDE = {
    "add_bos_token has no effect": {"tokenizer_config.json": {**ROLES, "add_bos_token": True, "add_eos_token": True}},
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "10000": {"content": "<late>", "special": True},
                "4002": {"content": "<early>", "lstrip": True, "special": False},
                "4001": {"content": "</s>", "rstrip": True, "normalized": False, "special": True},
            }
        },
        "special_tokens_map.json": {"pad_token": "<unread>"},
    },
    "special tokens that tokenizer.json lacks": {
        "tokenizer_config.json": {
            "pad_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True, "normalized": False},
            "eos_token": "<eos>",
            "bos_token": None,
            "image_token": "<image>",
            "additional_special_tokens": ["<one>", "ing"],
        }
    },
    "special_tokens_map.json": {
        "tokenizer_config.json": {"eos_token": "<overridden>"},
        "special_tokens_map.json": {"eos_token": {"content": "<eos>", "rstrip": True, "normalized": False}},
    },
    "an end token not marked special": {
        "tokenizer_config.json": {
            **ROLES,
            "tokenizer_class": "GPT2Tokenizer",
            "eos_token": "<end>",
            "added_tokens_decoder": {
                "4000": {"content": "<s>", "special": True},
                "4001": {"content": "</s>", "special": True},
                "4002": {"content": "<end>", "special": False},
            },
        }
    },
}


@pytest.mark.parametrize("case", FILES_BESIDE)
def test_files_beside_tokenizer_json_act_as_in_transformers(build_dir, tmp_path, byte_level, case):
    from transformers import AutoTokenizer

    byte_level.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    byte_level.save(str(tmp_path / "tokenizer.json"))
    for name, content in FILES_BESIDE[case].items():
        (tmp_path / name).write_text(json.dumps(content))
    oracle = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    assert_matches(build_dir, tmp_path, oracle, ["<unread> <overridden>"])
