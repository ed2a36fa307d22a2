#!/usr/bin/env python3
"""Times a copy-editing request with and without speculation, and prints both speeds and the acceptance rate.

Flags that this script does not know, such as --device, go to `tessera batch`.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PASSAGE = """\
The harbour libary opened in 1911, in a brick building that had once stored rope and sailcloth. For it's first forty \
years it had a single reading room, heated by a coal stove, and a collection of about six thousand books. Most of them \
were given by ships' officers, who left behind whatever they had finished on the voyage home. The shelves were \
therefore rich in almanacs, adventure novels and guides to foriegn ports, and poor in almost everything else.

After the flood of 1953, the town council moved the collection to the upper floor and hired it's first trained \
librarian. She catalogued every volume by hand, began a lending service for the lighthouse keepers, and persuaded the \
fishing cooperative to pay for a childrens room. By the time she retired, the library held thirty thousand books and \
recieved more visitors each year than the town had inhabitants.

Today the old reading room is used for lectures and for the winter film club. The stove is still their, though it has \
not been lit for decades, and the officers' books are kept in a glass case beside the stairs. Anyone may ask to see \
them, and a suprising number of people do."""
INSTRUCTION = "Correct the spelling in this text. Reply with the whole text, and change nothing else."


def measure(command: list[str], request: dict[str, object], repeats: int) -> tuple[list[int], float, str]:
    """The answer's tokens, its median speed with the prompt's time included, and the program's notes."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    assert process.stdin and process.stdout
    speeds = []
    for _ in range(1 + repeats):  # the first also waits for the model to load
        started_at = time.perf_counter()
        print(json.dumps(request), file=process.stdin, flush=True)
        response = json.loads(process.stdout.readline() or "{}")
        if "choices" not in response:
            raise SystemExit(process.communicate()[1])
        tokens = response["choices"][0]["token_ids"]
        speeds.append(len(tokens) / (time.perf_counter() - started_at))
    return tokens, statistics.median(speeds[1:]), process.communicate()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", nargs="?", help=f"given first; default: {DEFAULT_MODEL}")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--text", type=Path, help="a file to edit in place of the built-in passage")
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tessera", default=str(ROOT / "build/tessera"))
    words = sys.argv[1:]
    # Otherwise the value of an engine flag would be taken for the model.
    has_model = bool(words) and not words[0].startswith("-")
    arguments, engine_flags = parser.parse_known_args(words if has_model else [DEFAULT_MODEL, *words])

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else PASSAGE
    messages = [{"role": "user", "content": f"{INSTRUCTION}\n\n{text}"}]
    request = {"messages": messages, "temperature": 0, "max_tokens": arguments.max_tokens}
    command = [arguments.tessera, "batch", arguments.model, "-", "--no-prefix-cache", *engine_flags]
    plain, plain_speed, _ = measure(command, request, arguments.repeats)
    drafted, speed, notes = measure([*command, "--draft", arguments.draft], request, arguments.repeats)
    [(accepted, checked)] = re.findall(r"Accepted (\d+) of (\d+) draft tokens", notes)
    figures = {
        "output_tokens": len(drafted),
        "same_tokens": drafted == plain,
        "plain_tokens_per_s": round(plain_speed, 1),
        "speculative_tokens_per_s": round(speed, 1),
        "speedup": round(speed / plain_speed, 2),
        "acceptance_rate": round(int(accepted) / max(int(checked), 1), 3),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
