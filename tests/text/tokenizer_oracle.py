"""Runs Tessera's tokenizer through its test driver and holds it to `tokenizers`."""

import json
import random
import subprocess
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

EDGE_TEXTS = [
    "",
    " ",
    "  a  ",
    "Hi there 🦙",
    "I'm sure they'LL say it's 'ſ 'Tis",
    "1 22  333\n\n4444 55555 1234567 ½ ² ٣٤٥",
    "a\r\nb\n\n\tc \t\n \x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000d",
    "e\u0301 \u212b \u1e0b\u0323 \u1100\u1161\u11a8 \uac00\u11a7 \ufb01 \ufdfa \u0130 ΟΔΟΣ \u0958",
    "你好，世界。ひらがな、カタカナー 한국어 ไทย हिन्दी العربية",
    "👩\u200d👩\u200d👧 🇨🇭 \ufeff\ufffd\x00\U0010ffff",
    "▁a ▁▁b Ġc <0x41>",
    "def f(x):\n        return x**2  # ...!!! $5+`y`",
    " " * 300 + "a" * 300 + "\n" * 300 + "7" * 300,
]
FRAGMENTS = [
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "the",
    "The",
    "ing",
    "'s",
    "'RE",
    "1",
    "234",
    ".",
    "?!",
    "_",
    "▁",
]


def settled_characters() -> list[list[str]]:
    """By category, the characters of Unicode 3.2 that kept theirs: no library's Unicode version matters to them."""
    groups: dict[str, list[str]] = {}
    for character in map(chr, range(0x1E000)):
        category = unicodedata.ucd_3_2_0.category(character)
        if category not in ("Cn", "Cs") and category == unicodedata.category(character):
            groups.setdefault(category, []).append(character)
    return list(groups.values())


SETTLED = settled_characters()


def random_texts(seed: int, count: int, tokens: list[str]) -> list[str]:
    rng = random.Random(seed)

    def piece() -> str:
        kind = rng.random()
        if kind < 0.55:
            return rng.choice(FRAGMENTS)
        if kind < 0.7 and tokens:
            token = rng.choice(tokens)
            return rng.choice([token, token, token[:-1], token.upper()])
        return "".join(rng.choices(rng.choice(SETTLED), k=rng.randint(1, 3)))

    return ["".join(piece() for _ in range(rng.randint(1, 20))) for _ in range(count)]


def ask(build_dir: Path, folder: Path, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run([build_dir / "tokenizer_driver", folder], input=lines.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def encode(build_dir: Path, folder: Path, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    requests = [{"text": text, "add_special_tokens": add_special_tokens} for text in texts]
    return [answer["ids"] for answer in ask(build_dir, folder, requests)]


def assert_matches(build_dir: Path, folder: Path, oracle: Tokenizer, more_texts: list[str] | None = None) -> None:
    """Compares encoding, decoding, streaming and streaming after a prompt."""
    added = [token.content for token in oracle.get_added_tokens_decoder().values()]
    texts = EDGE_TEXTS + random_texts(1, 300, added) + (more_texts or [])
    vocabulary = oracle.get_vocab()
    rng = random.Random(2)
    cases: list[tuple[dict[str, Any], dict[str, Any]]] = []  # a request, and what its answer must hold

    def expect_decoding(ids: list[int], skip: bool) -> None:
        whole = oracle.decode(ids, skip)
        cases.append(({"ids": ids, "prompt": [], "skip_special_tokens": skip}, {"text": whole, "joined": whole}))
        cut = rng.randint(0, len(ids))
        start = oracle.decode(ids[:cut], skip)
        if not start.endswith("\ufffd"):
            request = {"ids": ids[cut:], "prompt": ids[:cut], "skip_special_tokens": skip}
            cases.append((request, {"joined": whole[len(start) :]}))

    for text in texts:
        for special in (False, True):
            ids = oracle.encode(text, add_special_tokens=special).ids
            cases.append(({"text": text, "add_special_tokens": special}, {"ids": ids}))
        expect_decoding(ids, skip=rng.random() < 0.5)

    # Sequences that no text gives, with broken characters. Broken runs of <0xNN> tokens differ by design.
    num_ids = max(vocabulary.values()) + 1
    pool = sorted(id for token, id in vocabulary.items() if not token.startswith("<0x"))
    for _ in range(100):
        ids = rng.choices(pool[:300], k=8) + rng.choices(pool, k=4) + [pool[-1], num_ids]
        rng.shuffle(ids)
        expect_decoding(ids, skip=rng.random() < 0.5)
    cases.append(({}, {"num_ids": num_ids}))

    for (request, expected), answer in zip(cases, ask(build_dir, folder, [case[0] for case in cases]), strict=True):
        answer["joined"] = "".join(answer.get("chunks", []))
        for key, value in expected.items():
            assert answer[key] == value, f"{key} of {request!r:.300} is {answer[key]!r:.300}, not {value!r:.300}"
