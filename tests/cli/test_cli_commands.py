"""`run`, `tokenize`, `info` and `bench`."""

import itertools
import json
import os
import subprocess

import pytest
from cli_support import CONTEXT, TEMPLATE, VOCABULARY, edit_config, from_windows, json_lines, user
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer


def batch_text(cli, model, **request):
    choice = cli.json("batch", model, "-", stdin=json_lines([{"max_tokens": 24} | request]))[0]["choices"][0]
    return (choice["message"]["content"] if "messages" in request else choice["text"]).encode() + b"\n"


def answer(cli, model, *arguments, **options):
    text = cli("run", model, "--max-tokens", 24, *arguments, **options).stdout
    assert text.strip()
    return text


def test_run_prints_the_answer_alone_and_announces_its_choices(cli, tiny):
    result = cli("run", tiny, "hi", "--max-tokens", 24, "--max-context", 128)
    assert result.stdout == batch_text(cli, tiny, messages=[user("hi")])
    assert len(result.stdout) == 25
    assert f"in fp32, with a context of 128 tokens (the model allows {CONTEXT})" in result.stderr
    assert "Loading weights: 100%" in result.stderr and "\r" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--raw"], {"prompt": "hi"}),
        (["--system", "Be brief."], {"messages": [{"role": "system", "content": "Be brief."}, user("hi")]}),
        (["--chat-template-kwargs", '{"speaker": "Q"}'], {"chat_template_kwargs": {"speaker": "Q"}}),
        (["--temperature", 2, "--top-k", 9, "--seed", -7], {"temperature": 2, "top_k": 9, "seed": -7}),
        (["--temperature", 1, "--top-p", 0.5, "--seed", "010"], {"temperature": 1, "top_p": 0.5, "seed": 10}),
    ],
)
def test_a_flag_means_what_its_request_field_does(cli, tiny, flags, fields):
    request = fields if "prompt" in fields else {"messages": [user("hi")]} | fields
    assert answer(cli, tiny, "hi", *flags) == batch_text(cli, tiny, **request) != answer(cli, tiny, "hi")


def test_stop_strings_are_taken_whole(cli, tiny):
    text = answer(cli, tiny, "hi").decode()
    stop = text[8:11]
    stopped = answer(cli, tiny, "--stop", f"[{text[0]},{text[1]}]", "--stop", stop, "hi")
    assert stopped.decode() == text[: text.index(stop)] + "\n"


@pytest.mark.parametrize("prompt", ["chat", "--help", "[a,b]", "{}", "$HOME `id` é 🦙", " two\nlines\n"])
def test_a_prompt_argument_is_taken_as_it_is(cli, tiny, prompt):
    assert answer(cli, tiny, "--raw", "--", prompt) == batch_text(cli, tiny, prompt=prompt)


@pytest.mark.parametrize("piped", [b"one\n\n two", b"one\n\n two\n", from_windows(b"\none\n\n two\n \n\n")])
def test_a_piped_prompt_equals_the_clean_argument(cli, tiny, piped):
    assert answer(cli, tiny, "--raw", stdin=piped) == answer(cli, tiny, "--raw", "one\n\n two")


def test_a_checkpoint_saved_on_windows_gives_the_same_answer(cli, tiny, editable):
    for path in editable.glob("*.json"):
        path.write_bytes(from_windows(b"\n" + path.read_bytes().replace(b",\n", b",\n\n") + b"\n\n"))
    (editable / "chat_template.jinja").write_bytes(from_windows(TEMPLATE.encode()))
    assert answer(cli, editable, "hi") == answer(cli, tiny, "hi")


def test_an_answer_without_a_limit_runs_to_the_end_of_the_context(cli, tiny):
    result = cli("run", tiny, "--raw", "hi")
    assert len(result.stdout) == CONTEXT - len("hi") + len("\n")
    assert "end of the context" in result.stderr


def test_random_weights_need_only_a_config_and_speak_in_ids(cli, tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    flags = ["--random-weights", "--temperature", 0, "--ignore-eos"]
    ids = answer(cli, tmp_path, "1 15, 7", *flags)
    assert len(ids.split()) == 24 and all(0 <= int(word) < VOCABULARY for word in ids.split())
    assert answer(cli, tmp_path, "1,15,7", *flags) == ids
    assert "must be token ids" in cli.error("run", tmp_path, "hi", *flags)


@pytest.mark.hub
def test_the_default_model_answers_sensibly(tessera, device):
    line = [tessera, "run", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]
    flags = ["--device", device, "--temperature", "0", "--max-tokens", "16"]
    assert "Paris" in subprocess.run(line + flags, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_make_run_hands_over_the_prompt_as_text(request, tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/tessera").write_text("#!/bin/sh\nprintf '%s|' \"$@\"\n")
    (tmp_path / "build/tessera").chmod(0o755)
    prompt = 'It\'s "$5", $$, $(error expanded) `echo x` \\ # ;\nand more'
    line = ["make", "-f", request.config.rootpath / "Makefile", "--assume-old=build", "run"]
    line += ["RUN_FLAGS=--seed 1", "MODEL=my $folder", f"PROMPT={prompt}"]
    output = subprocess.check_output(line, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
    assert output == f"run|--seed|1|--|my $folder|{prompt}|"


def test_tokenize_needs_only_the_tokenizer_and_goes_on_after_a_bad_line(cli, editable):
    for name in ["config.json", "generation_config.json", "model.safetensors"]:
        (editable / name).unlink()
    lines = b'{"prompt": "caf\xc3\xa9"}\n\nnonsense\n' + json_lines([{"messages": [user("hi")]}])
    plain, bad, chat = cli.json("tokenize", editable, stdin=from_windows(lines), status=3)
    tokenizer = Tokenizer.from_file(str(editable / "tokenizer.json"))
    rendered = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"
    assert plain == {"text": "café", "tokens": tokenizer.encode("café").ids}
    assert "line 3" in bad["error"]["message"]
    assert chat == {"text": rendered, "tokens": tokenizer.encode(rendered).ids}


def test_a_template_file_replaces_the_models_own(cli, tiny, tmp_path):
    (tmp_path / "mine.jinja").write_bytes(from_windows(b"Q: {{ messages[0].content }}\nA:\n"))
    flags = ["--chat-template", tmp_path / "mine.jinja"]
    assert cli.json("tokenize", tiny, *flags, stdin=json_lines([{"messages": [user("hi")]}]))[0]["text"] == "Q: hi\nA:"
    assert answer(cli, tiny, "hi", *flags) == answer(cli, tiny, "--raw", "Q: hi\nA:")


def test_info_needs_only_the_config_and_follows_the_engine_flags(cli, tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    flags = ["--kv-tokens", 128, "--page-size", 16, "--max-batch", 3, "--max-step-tokens", 48, "--dtype", "bf16"]
    facts = json.loads(cli("info", tmp_path, "--json", *flags).stdout)
    expected = {"family": "llama", "num_layers": 2, "head_dim": 16, "dtype": "bf16", "fits": True, "kv_tokens": 128}
    expected |= {"max_context": 128, "max_batch": 3, "max_step_tokens": 48, "page_size": 16}
    assert facts.items() >= expected.items()
    assert facts["kv_bytes"] == 128 * 2 * 2 * 32 * (4 if facts["kv_dtype"] == "fp32" else 2)
    assert [line.split()[0] for line in cli("info", tmp_path).stdout.decode().splitlines()] == list(facts)


def test_info_and_the_engine_agree_on_the_dtype_where_the_config_names_none(cli, editable):
    weights = editable / "model.safetensors"
    save_file({name: tensor.astype("float16") for name, tensor in load_file(weights).items()}, weights)
    edit_config(editable, dtype=None)
    assert cli.json("info", editable, "--json")[0]["dtype"] == "fp32"
    assert " in fp32," in cli("run", editable, "hi", "--max-tokens", 1).stderr


def test_bench_reports_each_combination_from_one_load(cli, tiny):
    result = cli("bench", tiny, "--batch", "1,3", "--input-len", "5,70", "--output-len", "1,9", "--json")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    sizes = [(row["batch"], row["input_len"], row["output_len"]) for row in rows]
    assert sizes == list(itertools.product([1, 3], [5, 70], [1, 9]))
    assert result.stderr.count("Running on") == 1
    for row in rows:
        assert row["requests"] == row["batch"] and row["load_s"] > 0
        assert (row["decode_step_ms"] is None) == (row["output_len"] == 1)
        total_ms = 1000 * row["batch"] * row["output_len"] / row["output_tokens_per_s"]
        assert 0 < row["first_token_ms"] < total_ms * 1.01
        assert (row["decode_step_ms"] or 0) * (row["output_len"] - 1) < total_ms * 1.01


def test_bench_keeps_the_batch_full_for_more_requests(cli, tiny):
    header, row = cli("bench", tiny, "--batch", 2, "--requests", 7, "--output-len", 4).stdout.decode().splitlines()
    figures = dict(zip(header.split(), map(float, row.split()), strict=True))
    assert (figures["batch"], figures["requests"]) == (2, 7) and figures["decode_step_ms"] > 0


def test_bench_does_not_pass_off_a_smaller_load_as_the_one_asked_for(cli, tiny):
    assert "257 tokens" in cli.error("bench", tiny, "--output-len", 129)
    assert "--kv-tokens" in cli("bench", tiny, "--batch", 4, "--kv-tokens", 256, "--output-len", 4).stderr
