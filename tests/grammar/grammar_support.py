"""Talks to grammar_driver, and judges what it generates."""

import json
import subprocess

import jsonschema
import pytest
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Driver:
    def __init__(self, build_dir, folder, end_tokens):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.end_ids = [self.tokenizer.token_to_id(token) for token in end_tokens]
        self.errors = folder / "stderr"
        with self.errors.open("w") as errors:
            command = [build_dir / "grammar_driver", folder, *end_tokens]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)

    def close(self):
        self.process.communicate()
        assert (self.process.returncode, self.errors.read_text()) == (0, "")

    def ask(self, **job):
        if "schema" in job and not isinstance(job["schema"], str):
            job["schema"] = json.dumps(job["schema"])
        self.process.stdin.write(json.dumps(job).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver ended with {self.process.wait()}: {self.errors.read_text()}"
        return json.loads(line)

    def refusal(self, **job):
        answer = self.ask(**job)
        assert "error" in answer
        return answer["error"]

    def walk_ids(self, count=20, **job):
        answer = self.ask(walks=count, **job)
        if "error" in answer:
            pytest.fail(answer["error"])
        for ids in answer["walks"]:
            assert isinstance(ids, list), (ids, job)
            assert ids[-1] in self.end_ids
            assert len(ids) <= job.get("max_tokens", len(ids)), self.tokenizer.decode(ids)
            assert not set(ids[:-1]) & set(self.end_ids)
        return [ids[:-1] for ids in answer["walks"]]

    def walks(self, count=20, **job):
        return [self.tokenizer.decode(ids, skip_special_tokens=False) for ids in self.walk_ids(count, **job)]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def accepts(self, text, **job):
        return self.accepts_ids([*self.encode(text), self.end_ids[0]], **job)

    def accepts_ids(self, ids, **job):
        answer = self.ask(texts=[ids], **job)
        if "error" in answer:
            pytest.fail(answer["error"])
        return answer["passed"] == [len(ids)]


def validator_for(schema):
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def check_walks(driver, schema, count=20, **job):
    validator = validator_for(schema)
    values = [json.loads(text) for text in driver.walks(count, schema=schema, **job)]
    for value in values:
        validator.validate(value)
    return values


def run_batch(tessera, requests, *flags):
    """The responses of a small published model. Each request's `ask` becomes its one message."""
    lines = [
        json.dumps({"messages": [{"role": "user", "content": request.pop("ask")}], "max_tokens": 200} | request)
        for request in requests
    ]
    command = [tessera, "batch", MODEL, "-", *flags]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=False)
    assert result.returncode in (0, 3), result.stderr
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]
