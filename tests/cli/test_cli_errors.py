"""Whatever is wrong, the user gets one message that names it, and the documented exit status."""

import json
import os
import re

import pytest
from cli_support import CONTEXT, VOCABULARY, edit_config, only_error

COMMANDS = ["run", "chat", "batch", "tokenize", "info", "bench"]


def test_help_and_version_are_results(cli):
    assert re.fullmatch(rb"tessera \d+\.\d+\.\d+\n", cli("--version").stdout)
    overview = cli("--help").stdout.decode()
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert "MODEL" in cli(command, "--help").stdout.decode()


def test_the_manual_lists_every_flag(cli, request):
    manual = (request.config.rootpath / "docs/cli.md").read_text()
    flags = {flag for command in COMMANDS for flag in re.findall(r"--[a-z-]+", cli(command, "--help").stdout.decode())}
    assert {flag for flag in flags if f"`{flag}" not in manual} == set()


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "a command is needed"),
        ("generate M", "'generate' is not a command"),
        ("run", "MODEL"),
        ("run M two words", "words. Quote a prompt"),
        ("run M hi --colour", "--colour"),
        ("run M hi --max-tokens", "--max-tokens"),
        ("run M hi --max-tokens 0", "max_tokens"),
        ("run M hi --max-tokens 1.5", "whole number"),
        ("run M hi --max-tokens 4294967297", "out of range"),
        ("run M hi --max-tokens 1 --max-tokens 2", "--max-tokens"),
        ("run M hi --seed 99999999999999999999", "out of range"),
        ("run M hi --temperature -1", "temperature"),
        ("run M hi --temperature nan", "temperature"),
        ("run M hi --temperature 0,7", "not a number"),
        ("run M hi --top-p 1.5", "top_p"),
        ("run M hi --top-k -2", "top_k"),
        ("run M hi --raw --system brief", "--system"),
        ("run M hi --chat-template-kwargs [1]", "object"),
        ("run M hi --logprobs", "--logprobs: this version"),
        ("run M hi --pp 0", "--pp"),
        ("run M hi --tp 64 --pp 64", "--tp times --pp"),
        ("run M hi --tp 2 --devices 0", "Name one for each rank"),
        ("run M hi --devices 0,-1", "--devices"),
        ("run M hi --devices 0 --device cpu", "--device cpu"),
        ("run M hi --min-p 1.5", "min_p"),
        ("run M hi --repetition-penalty 0", "repetition_penalty"),
        ("run M hi --beam-width 65", "beam_width"),
        ("run M hi --early-stopping soon", "--early-stopping"),
        ("run M hi --logit-bias 7", "ID=BIAS"),
        ("run M hi --bad-words-token-ids 1,-2", "--bad-words-token-ids"),
        ("run M hi --quantize int3", "quantization mode"),
        ("run M hi --kv-dtype int4", "--kv-dtype"),
        ("run M hi --draft-tokens 17", "--draft-tokens"),
        ("run M hi --attention-window 0", "--attention-window"),
        ("run M hi --adapter folder", "NAME=DIR"),
        ("run M hi --adapter a=x --adapter b=y", "uses one"),
        ("batch M - --adapter M=x", "name of the model"),
        ("batch M - --adapter a=x --adapter a=y", "--adapter"),
        ("bench M --batch 4 --beam-width 2 --max-batch 4", "--max-batch"),
        ("info M --device tpu", "--device"),
        ("info M --device cuda:-1", "--device"),
        ("info M --dtype int3", "--dtype"),
        ("info M --memory-fraction 1.1", "--memory-fraction"),
        ("info M --threads 0", "--threads"),
        ("info M --max-context -5", "--max-context"),
        ("batch M", "FILE"),
        ("batch M - --resume", "--output"),
        ("bench M --batch 1,,2", "--batch"),
        ("bench M --output-len 0", "--output-len"),
        ("bench M --batch 4 --requests 2", "--requests"),
        ("bench M --batch 4 --max-batch 2", "--max-batch"),
    ],
)
def test_a_bad_command_line_is_refused_before_the_model_is_touched(cli, line, named):
    assert named in cli.error(*line.split(), status=2)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["empty", "halved", "overwritten"])
def test_a_damaged_file_is_named(cli, editable, name, damage):
    whole = (editable / name).read_bytes()
    damaged = {"empty": b"", "halved": whole[: len(whole) // 2], "overwritten": b"\xff" * 24 + whole[24:]}[damage]
    (editable / name).write_bytes(damaged)
    assert name in cli.error("run", editable, "hi")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(cli, editable, name):
    (editable / name).unlink()
    assert name in cli.error("run", editable, "hi")


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]
)
def test_a_broken_link_does_not_pass_for_a_file_that_the_model_lacks(cli, editable, name):
    (editable / name).unlink()
    (editable / name).symlink_to("../blobs/gone")
    assert f"{name} is a link to ../blobs/gone" in cli.error("run", editable, "hi")


@pytest.mark.parametrize("model", ["nobody/nothing", "./no/such/folder", "not a name"])
@pytest.mark.parametrize("command", ["run", "tokenize", "info"])
def test_a_wrong_model_is_named(cli, command, model):
    assert model in cli.error(command, model, stdin=b"hi")


def test_control_characters_in_a_message_are_spelled_out(cli):
    assert r"a\x1b[2J\nerror: b" in cli.error("info", "a\x1b[2J\nerror: b")


def test_a_prompt_longer_than_the_context_is_refused(cli, tiny):
    assert str(CONTEXT) in cli.error("run", tiny, "--raw", "x" * CONTEXT)
    assert "--max-context" in cli.error("run", tiny, "--raw", "x" * 40, "--max-context", 32)


@pytest.mark.parametrize(
    ("prompt", "named"),
    [("x" * CONTEXT, "Shorten"), ("x" * 100_000, "Shorten"), (b"caf\xe9", "UTF-8")],
    ids=["long", "huge", "latin-1"],
)
def test_a_bad_prompt_is_refused_without_the_weights(cli, editable, prompt, named):
    (editable / "model.safetensors").unlink()
    assert named in cli.error("run", editable, prompt)


@pytest.mark.parametrize("arguments", [["run", "hi"], ["chat"], ["batch", "-"], ["info"], ["bench"]])
def test_a_folder_that_is_no_model_is_reported_as_such(cli, tmp_path, arguments):
    (tmp_path / "model.gguf").touch()
    assert "has no config.json" in cli.error(arguments[0], tmp_path, *arguments[1:])


def test_an_endless_prompt_is_refused(cli, tiny):
    with open("/dev/zero") as endless:
        assert "32 MiB" in only_error(cli.finish(cli.start("run", tiny, stdin=endless), status=1))


def test_an_empty_or_binary_prompt_is_refused(cli, tiny):
    assert "no prompt" in cli.error("run", tiny, stdin=b"\r\n\n")
    assert "no tokens" in cli.error("run", tiny, "--raw", "")
    assert "UTF-8" in cli.error("run", tiny, b"caf\xe9")


def test_a_token_id_outside_the_vocabulary_is_refused(cli, tiny):
    assert "stop_token_ids" in cli.error("run", tiny, "hi", "--stop-token-ids", VOCABULARY)


def test_a_model_too_big_for_memory_is_refused_but_can_be_described(cli, editable):
    edit_config(editable, hidden_size=16384, num_attention_heads=128, intermediate_size=262144, num_hidden_layers=500)
    message = cli.error("run", editable, "hi", "--random-weights")
    assert "TB" in message
    facts = json.loads(cli("info", editable, "--json").stdout)
    assert not facts["fits"] and "TB" in facts["shortfall"]


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(cli, tiny):
    assert "--device cpu" in cli.error("run", tiny, "hi", "--device", "cuda")


def test_a_message_is_never_dropped_for_want_of_a_template(cli, editable):
    (editable / "chat_template.jinja").unlink()
    assert "--system needs a chat template" in cli.error("run", editable, "hi", "--system", "Be brief.")
    assert "--chat-template FILE" in cli.error("chat", editable)


@pytest.mark.parametrize("arguments", [["run", "hi"], ["batch", "-"], ["tokenize"], ["info"], ["bench"]])
def test_a_result_that_cannot_be_written_is_an_error(cli, tiny, arguments):
    def message(stdout):
        process = cli.start(arguments[0], tiny, *arguments[1:], stdout=stdout)
        return only_error(cli.finish(process, b'{"prompt": "hi"}\n', status=1))

    with open("/dev/full", "w") as full:
        assert "standard output: No space left" in message(full)
    reading, writing = os.pipe()
    os.close(reading)
    assert "standard output: Broken pipe" in message(writing)
    os.close(writing)
