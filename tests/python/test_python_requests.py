"""What the package takes and gives: prompts, options, outputs, streams and errors."""

import ast
import gc
import json
import logging
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cli_support import CONTEXT, VOCABULARY, Program, json_lines, user, write_adapter
from safetensors.numpy import load_file, save_file

from tessera import LLM, EngineOptions, Error, RequestError, SamplingParams, __version__, _native

ROOT = Path(__file__).resolve().parents[2]


def texts(results):
    return [result.text for result in results]


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "é🦙", "n": 2, "temperature": 1, "seed": 5, "logprobs": 2, "prompt_logprobs": 1, "custom_id": [1]},
        {"prompt": [40, 41], "echo": True, "logit_bias": {70: 3.5}, "stop": ["zz"]},
        {"messages": [user("hi")], "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"speaker": "x"}},
        {"messages": [user("hi")], "structured_outputs": {"choice": ["yes", "no"]}},
    ],
)
def test_an_output_is_the_object_that_the_program_gives(llm, letters, tessera, tmp_path, fields):
    fields = fields | {"max_tokens": 6, "cache_salt": str(fields)}
    [expected] = Program(tessera, tmp_path).json("batch", letters, "-", stdin=json_lines([fields]))
    [result] = (
        llm.chat(fields.pop("messages"), fields) if "messages" in fields else llm.generate(fields.pop("prompt"), fields)
    )
    varying = {"id": None, "created": None}
    assert json.loads(json.dumps(result)) | varying == expected | varying
    assert [output.token_ids for output in result.outputs] == [choice["token_ids"] for choice in expected["choices"]]
    assert pickle.loads(pickle.dumps(result)).outputs == result.outputs


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    [expected] = llm.generate("abc", max_tokens=5)
    ids = expected.prompt_token_ids
    assert (expected.prompt, len(ids), len(expected.text), expected.finished) == ("abc", 3, 5, True)
    forms = [ids, tuple(ids), np.array(ids), list(np.array(ids)), {"prompt": "abc"}, {"prompt_token_ids": ids}]
    for form in forms:
        assert texts(llm.generate(form, max_tokens=np.int64(5))) == [expected.text]
    assert texts(llm.generate(iter(forms), max_tokens=5)) == [expected.text] * len(forms)
    assert texts(llm.generate(np.array(["abc", "abc"]), max_tokens=5)) == [expected.text] * 2
    assert llm.generate([]) == llm.chat([]) == []


def test_a_batch_comes_back_in_order_with_each_requests_own_options(llm):
    prompts = [f"prompt {i}" for i in range(100)]
    params = [SamplingParams(max_tokens=1 + i * 7 % 11, temperature=2) for i in range(100)]
    results = llm.generate(prompts, params, temperature=0)
    assert [result.prompt for result in results] == prompts
    alone = [llm.generate(prompt, max_tokens=own["max_tokens"])[0] for prompt, own in zip(prompts, params, strict=True)]
    assert texts(results) == texts(alone)
    chats = [[user("a")], [user("b")]]
    assert texts(llm.chat(chats, max_tokens=4)) == [llm.chat(chat, max_tokens=4)[0].text for chat in chats]


def test_a_batch_reaches_the_scheduler_together(llm):
    before = llm.statistics()["num_steps"]
    llm.generate(list("abcdefghijklmnop"), max_tokens=3)
    assert llm.statistics()["num_steps"] == before + 3


def test_a_chat_takes_vllms_count_of_log_probabilities(llm):
    for count in (0, 3):
        [entries] = llm.chat([user("hi")], max_tokens=1, logprobs=count)[0].outputs[0].logprobs
        assert [entry.rank for entry in entries.values()] == ([1, 2, 3] if count else [None])


@pytest.mark.parametrize("source", ["abc", [user("hi")]])
def test_a_streams_chunks_join_to_the_whole(llm, source):
    options = SamplingParams(n=2, temperature=5, seed=1, max_tokens=60, logprobs=1, ignore_eos=True)
    [whole] = llm.generate(source, options) if isinstance(source, str) else llm.chat(source, options)
    chunks = list(llm.stream(source, options))
    assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert all(chunk.prompt_token_ids == whole.prompt_token_ids for chunk in chunks)
    for output in whole.outputs:
        parts = [chunk.outputs[0] for chunk in chunks if chunk.outputs[0].index == output.index]
        assert "".join(part.text for part in parts) == output.text
        assert [token for part in parts for token in part.token_ids] == output.token_ids
        assert [entries for part in parts for entries in part.logprobs] == output.logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_a_tool_call_is_parsed(letters, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ tools | length }}{{ messages[0].content }}")
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
    with LLM(letters, device="cpu", chat_template=template, tool_format="hermes") as llm:
        [output] = llm.chat([user("hi")], tools=[tool], tool_choice="required", max_tokens=80)[0].outputs
    assert output.tool_calls[0]["function"]["name"] == "now"
    assert output.text == ""


def test_an_adapter_is_chosen_by_name(llm, letters, tmp_path):
    with LLM(letters, device="cpu", adapters={"poet": write_adapter(tmp_path / "a=b")}) as tuned:
        base, poet = tuned.generate(["abc"] * 2, [{}, {"model": "poet"}], max_tokens=20)
    assert llm.generate("abc", max_tokens=20)[0].text == base.text != poet.text


def test_logits_outlive_their_output_and_their_model(letters):
    with LLM(letters, device="cpu") as llm:
        logits = llm.generate("abc", max_tokens=2, generation_logits=True)[0].outputs[0].logits
    copy = logits.copy()
    del llm
    gc.collect()
    junk = [np.ones_like(copy) for _ in range(100)]
    assert logits.shape == (2, VOCABULARY) and (logits == copy).all() and (logits != junk[0]).any()


def test_a_progress_bar_counts_requests_when_it_is_asked_for(llm, capsys):
    llm.generate(["a", "b", "c"], max_tokens=2)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b", "c"], max_tokens=2, use_tqdm=True)
    printed = capsys.readouterr()
    assert printed.out == "" and "3/3" in printed.err and "output tokens/s" in printed.err


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"top_p": 1.5}, "top_p is 1.5, but must be from 0 to 1"),
        ("a", {"max_token": 1}, "'max_token' is not a field"),
        ("a", {"best_of": 2}, "best_of is not supported"),
        ("a", {"temperature": float("nan")}, "temperature is not valid"),
        ("a", {"stop": b"x"}, "stop is not valid.*bytes"),
        ("a", {"logit_bias": {191222: -100}}, "191222"),
        ("a", {"embedding_bias": np.zeros(3)}, "embedding_bias"),
        ("a", {"embedding_bias": np.full(VOCABULARY, np.inf)}, "embedding_bias"),
        ("a", {"embedding_bias": np.zeros((1, VOCABULARY))}, "in 1 dimension"),
        ("a", {"draft_token_ids": [1, 2], "draft_logits": np.zeros((4, VOCABULARY // 2))}, "has 4 rows"),
        ("a", {"generation_logits": 1}, "must be True or False"),
        ("a", {"model": "poet"}, "'poet' does not exist"),
        ("a", {"stream": True}, r"Call stream\(\)"),
        ("a", {"messages": []}, "first argument"),
        ("a", {"sampling_params": [{}, {}]}, "2 entries for 1 requests"),
        ("a", {"sampling_params": 16}, "Use tessera.SamplingParams"),
        ("\ud800", {}, "surrogate"),
        (None, {}, "must be a list"),
        (b"abc", {}, "must be a list"),
        ([1.5], {}, "token id"),
        ([VOCABULARY], {}, str(VOCABULARY)),
        ([["a", "b"]], {}, "a string or a list of token ids"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data"),
    ],
)
def test_a_bad_request_raises_and_harms_nothing(llm, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt, **options)
    assert len(llm.generate("a", max_tokens=2)[0].text) == 2


def test_a_bad_request_stops_its_batch_before_it_starts_or_takes_its_place(llm):
    prompts = ["a", "b" * CONTEXT, "c"]
    before = llm.statistics()
    with pytest.raises(ValueError, match="request 1: this model's maximum context length is 256") as caught:
        llm.generate(prompts, max_tokens=2)
    assert llm.statistics() == before
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.param, copy.code, str(copy)) == ("prompt", "context_length_exceeded", str(caught.value))
    first, error, last = llm.generate(prompts, max_tokens=2, return_exceptions=True)
    assert isinstance(error, RequestError) and (first.prompt, last.prompt) == ("a", "c")


def test_a_request_that_fails_while_running_loses_no_other(llm, letters, tmp_path):
    folder = shutil.copytree(letters, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, device="cpu") as broken:
        with pytest.raises(Error, match="request 0: the model's logits are not finite") as caught:
            broken.generate([[0], [1]], max_tokens=9)
        with pytest.raises(Error, match="not finite"):
            list(broken.stream([0]))
    assert not isinstance(caught.value, RequestError)
    assert caught.value.results[1].text == llm.generate([1], max_tokens=9)[0].text


@pytest.mark.parametrize("option", ["prompt_logprobs", "generation_logits", "context_logits"])
def test_what_cannot_be_streamed_is_refused(llm, option):
    with pytest.raises(RequestError, match="cannot be streamed"):
        next(llm.stream("a", {option: 1 if option == "prompt_logprobs" else True}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max-batch"),
        ({"max_batch": 1.5}, "max_batch: '1.5' is not a whole number"),
        ({"max_batch": True}, "max_batch: must not be True or False"),
        ({"prefix_cache": "no"}, "prefix_cache: must be True or False"),
        ({"max_context": 8, "max_model_len": 9}, "the same option"),
        ({"dtype": "int3"}, "int3"),
        ({"adapters": ["a"]}, "adapters must be a dict"),
        ({"draft": "a\0b"}, "null character"),
    ],
)
def test_a_bad_engine_option_raises(letters, options, message):
    with pytest.raises(Error, match=message):
        LLM(letters, device="cpu", **options)


def test_an_unknown_keyword_or_model_raises(letters, tmp_path):
    with pytest.raises(TypeError, match="no option 'max_contxt'"):
        LLM(letters, max_contxt=8)
    with pytest.raises(Error, match=r"caf\\xe9"):
        LLM(tmp_path / "caf\udce9")


def test_vllms_names_reach_the_engine(letters, caplog):
    names = {"max_model_len": 96, "max_num_seqs": 2, "gpu_memory_utilization": 0.5, "tensor_parallel_size": 1}
    names |= {"block_size": 32, "enforce_eager": True, "kv_cache_dtype": "auto", "max_num_batched_tokens": 16}
    for is_on in (True, False):
        with caplog.at_level(logging.INFO, "tessera"):
            llm = LLM(letters, device="cpu", dtype="bfloat16", enable_prefix_caching=is_on, threads=None, **names)
        assert llm.max_context == 96
        assert "in bf16, with a context of 96 tokens" in caplog.text
        assert [llm.generate("a" * 40, max_tokens=1)[0].num_cached_tokens for _ in range(2)] == [0, 32 * is_on]


def test_the_typed_options_are_the_programs(tessera, llm):
    usage = subprocess.run([tessera, "batch", "--help"], capture_output=True, text=True, check=True).stdout
    flags = re.findall(r"(?:^  |,)--(?:no-)?([a-z-]+)", usage, re.MULTILINE)
    keywords = {flag.replace("-", "_") for flag in flags} - {"help", "output", "resume", "adapter"}
    assert len(keywords) > 20 and keywords <= set(EngineOptions.__annotations__)
    assert __version__ == subprocess.check_output([tessera, "--version"], text=True).split()[1]

    tables = (ROOT / "docs/requests.md").read_text().split("## Messages")[0]
    fields = {
        name for cell in re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)
    }
    ours = set(SamplingParams.__annotations__)
    assert ours - fields == {"generation_logits", "context_logits"}
    harmless = {"user", "store", "metadata", "prompt_cache_key", "safety_identifier", "service_tier"}
    not_options = {"prompt", "messages", "stream", "stream_options", "return_token_ids", "1", "true", "false", "null"}
    assert fields - ours == harmless | not_options


def test_the_stub_names_all_of_the_module():
    stub = ast.parse((ROOT / "python/tessera/_native.pyi").read_text())
    classes = {node.name: node.body for node in stub.body if isinstance(node, ast.ClassDef)}
    assert set(classes) == {name for name in dir(_native) if not name.startswith("_")}
    for name, body in classes.items():
        methods = {node.name for node in body if isinstance(node, ast.FunctionDef)} - {"__init__"}
        assert methods == {method for method in dir(getattr(_native, name)) if not method.startswith("_")}
