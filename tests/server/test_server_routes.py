"""Every route, streamed and not, through OpenAI's client. `tessera batch` says what the answers must be."""

import json
import math
import re

import openai
import pytest
from cli_support import TEMPLATE, json_lines, user
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from server_support import CHAT, COMPLETIONS

MODEL = "org/tiny"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [user("Hello")]


def joined(chunks, piece):
    """The pieces of each choice, in the order of their indexes."""
    texts = {}
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + (piece(choice) or "")
    return [texts[index] for index in range(len(texts))]


def test_a_chat_gets_the_answer_that_batch_gives(server, cli, tiny):
    request = {"messages": HELLO, "max_tokens": 20}
    [expected] = cli.json("batch", tiny, "-", stdin=json_lines([request]))
    answer = ChatCompletion.model_validate(server.post(CHAT, request).json())
    assert (answer.model, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (MODEL, "length", 20)
    assert answer.choices[0].message.content == expected["choices"][0]["message"]["content"]


def test_a_streamed_chat_joins_to_the_plain_one(server, client):
    request = {"model": MODEL, "messages": HELLO, "max_tokens": 40, "n": 3, "temperature": 0.2, "seed": 5}
    plain = client.chat.completions.create(**request)
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(**request))
    texts = joined(chunks, lambda choice: choice.delta.content)
    assert texts == [choice.message.content for choice in plain.choices]
    assert len(set(texts)) == 3
    assert joined(chunks, lambda choice: choice.finish_reason) == ["length"] * 3
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], plain.usage.total_tokens)
    assert len({ChatCompletionChunk.model_validate(event).id for event in server.post(CHAT, request).events()}) == 1


@pytest.mark.parametrize("prompt", ["abc", ["abc", "de"], [5, 6, 7], [[5, 6, 7], [8]]])
def test_completions_take_every_kind_of_prompt(client, cli, tiny, prompt):
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    lines = cli.json("batch", tiny, "-", stdin=json_lines({"prompt": one, "max_tokens": 9} for one in prompts))
    expected = [line["choices"][0]["text"] for line in lines]
    request = {"model": MODEL, "prompt": prompt, "max_tokens": 9}
    plain = Completion.model_validate(client.completions.create(**request).to_dict())
    assert [choice.text for choice in plain.choices] == expected
    assert joined(client.completions.create(**request, stream=True), lambda choice: choice.text) == expected


def test_echo_and_log_probabilities_stream_as_they_come_whole(client):
    request = {"model": MODEL, "prompt": "abcdef", "max_tokens": 100, "echo": True, "logprobs": 2}
    [plain] = client.completions.create(**request).choices
    assert plain.text.startswith("abcdef")
    assert [value is None for value in plain.logprobs.token_logprobs] == [True] + [False] * 105
    choices = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(choice.text for choice in choices) == plain.text
    streamed = [value for choice in choices if choice.logprobs for value in choice.logprobs.token_logprobs]
    assert streamed == plain.logprobs.token_logprobs


def test_a_stop_string_ends_a_stream_before_itself(server):
    whole = server.post(COMPLETIONS, {"prompt": "abc", "max_tokens": 30}).json()["choices"][0]["text"]
    response = server.post(COMPLETIONS, {"prompt": "abc", "stop": whole[20:24], "stream": True})
    assert response.streamed_text() == whole[: whole.index(whole[20:24])]
    server.wait_until_idle()


def test_structured_output_is_enforced_or_refused_before_the_stream_starts(server):
    request = {"prompt": "abc", "stream": True}
    assert re.fullmatch(
        r"\d{3}-[xy]",
        server.post(COMPLETIONS, request | {"structured_outputs": {"regex": r"\d{3}-[xy]"}}).streamed_text(),
    )
    assert server.post(COMPLETIONS, request | {"structured_outputs": {"regex": "("}}).error(400)


def test_a_grammar_too_ambiguous_to_follow_is_the_requests_fault(server):
    [letter] = json.loads(server.post("/tokenize", {"prompt": "a", "add_special_tokens": False}).body)["tokens"]
    grammar = 'root ::= x "\\u0001"\nx ::= x x | x x x | [a-z ]'
    request = {"prompt": "abc", "n": 16, "max_tokens": 400, "structured_outputs": {"grammar": grammar}}
    error = server.post(COMPLETIONS, request | {"temperature": 0, "logit_bias": {str(letter): 100}}).error(400)
    assert "too slow to follow" in error["message"]
    assert error["param"] == "structured_outputs"
    assert server.post(COMPLETIONS, {"prompt": "abc", "max_tokens": 1}).status == 200


def test_a_streamed_tool_call_joins_to_the_plain_one(serve, client, tmp_path):
    template = tmp_path / "tools.jinja"
    template.write_text("{{ tools | map(attribute='function.name') | join }}" + TEMPLATE)
    parameters = {"type": "object", "properties": {"city": {"const": "Besançon"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters | {"additionalProperties": False}}}
    request = {"model": MODEL, "messages": HELLO, "tools": [tool], "tool_choice": "required", "max_tokens": 200}
    request |= {"parallel_tool_calls": False}
    with pytest.raises(openai.BadRequestError, match="--tool-format"):
        client.chat.completions.create(**request)

    completions = serve("--chat-template", template, "--tool-format=hermes").client().chat.completions
    [plain] = completions.create(**request).choices
    [call] = plain.message.tool_calls
    assert (plain.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Besançon"})
    with completions.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("f", call.function.arguments)


def test_models_are_listed_and_retrieved(server, client):
    [model] = client.models.list()
    assert (Model.model_validate(model.to_dict()).id, model.max_model_len) == (MODEL, 256)
    assert client.models.retrieve(MODEL) == model
    assert server.get("/v1/models/org%2Ftiny").json() == server.get("/v1/models/org/tiny?x=1").json()
    assert server.get("/v1/models/%ff%").error(404)["code"] == "model_not_found"


def test_tokenize_and_detokenize_are_inverses(server, cli, tiny):
    for request in [{"prompt": "Hi 🦙"}, {"messages": HELLO}]:
        [expected] = cli.json("tokenize", tiny, stdin=json_lines([request]))
        found = server.post("/tokenize", request | {"model": MODEL}).json()
        assert (found["tokens"], found["count"], found["max_model_len"]) == (
            expected["tokens"],
            len(found["tokens"]),
            256,
        )
        assert server.post("/detokenize", {"tokens": found["tokens"]}).json()["prompt"] == expected["text"]
    assert server.post("/detokenize", {"tokens": [64], "model": "org/tiny"}).json() == {"prompt": "a"}
    assert server.post("/detokenize", {"tokens": [64], "model": "other"}).error(404)["code"] == "model_not_found"
    assert server.post("/detokenize", {"tokens": [64], "model": 1}).error(400)["param"] == "model"
    assert "99999" in server.post("/detokenize", {"tokens": [99999]}).error(400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_ones_that_clients_act_on(client, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens") as overflow:
        client.chat.completions.create(model=MODEL, messages=[user("a" * 300)], stream=stream)
    assert overflow.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=MODEL) as missing:
        client.chat.completions.create(model="other", messages=HELLO, stream=stream)
    assert (missing.value.code, missing.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match="191222"):
        client.completions.create(model=MODEL, prompt="a", logit_bias={"191222": -100}, stream=stream)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, {"messages": HELLO}, {"prompt": "a", "stop": ["x"] * 65}],
    ids=range(7),
)
def test_a_bad_body_gets_a_400_and_keeps_its_connection(server, body):
    with server.connect() as connection:
        assert connection.post(COMPLETIONS, body).response().error(400)["type"] == "invalid_request_error"
        assert connection.post(COMPLETIONS, {"prompt": "a", "max_tokens": 1}).response().status == 200


def test_other_paths_and_methods_get_error_objects(server):
    assert "/v1" in server.post("/chat/completions", {}).error(404)["message"]
    assert server.get("/\xff<b>").error(404)
    for response, allowed in [(server.get(CHAT), "POST"), (server.post("/health", {}), "GET, HEAD")]:
        assert response.error(405)
        assert response.headers["Allow"] == allowed


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for _ in range(2):
        assert server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "odd\n\x1b[2J": 1}).status == 200
    assert server.log().count(r"'odd\n\x1b[2J'") == 1


def test_metrics_count_what_was_served(serve):
    server = serve()
    usages = [server.post(COMPLETIONS, {"prompt": "a" * 70, "max_tokens": 5}).json()["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]
    server.post(COMPLETIONS, b"{")
    server.wait_until_idle()
    metrics = server.metrics()
    expected = {
        "prompt_tokens_total": 140,
        "cached_tokens_total": 64,
        "generated_tokens_total": 10,
        "steps_total": 10,
        "preemptions_total": 0,
        "errors_total 400": 1,
        "first_token_seconds_count": 2,
        "token_gap_seconds_count": 8,
        "token_gap_seconds_bucket 120": 8,
        "token_gap_seconds_bucket +Inf": 8,
    }
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["first_token_seconds_sum"] > 0


@pytest.mark.parametrize("source", ["flag", "environment"])
def test_the_api_needs_the_key_and_probes_do_not(serve, source):
    server = serve("--api-key=sesame", TESSERA_API_KEY="no") if source == "flag" else serve(TESSERA_API_KEY="sesame")
    for wrong in [None, "", "Bearer", "Bearer no", "Bearer sesam", "Bearer sesamE", "Bearer sesamesesame", "sesame"]:
        for path in [CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/v1/models", "/v1/models/org/tiny"]:
            assert server.post(path, {}, {"Authorization": wrong}).error(401)["code"] == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()
    assert server.client("sesame").completions.create(model=MODEL, prompt="a", max_tokens=1).choices
    assert server.get("/v1/models", {"Authorization": "bearer sesame"}).status == 200
    assert [server.get(path).status for path in ["/health", "/metrics", "/"]] == [200] * 3
    assert "sesame" not in server.log()


def test_cors_is_off_unless_asked_for(server, serve):
    def allowed(server, method, origin):
        response = server.call(method, CHAT, headers={"Origin": origin, "Access-Control-Request-Headers": "x-a, x-b"})
        return {name: value for name, value in response.headers.items() if name.startswith("Access-Control-Allow")}

    origin = "https://b.example"
    assert allowed(server, "OPTIONS", origin) == allowed(server, "POST", origin) == {}
    listed = serve("--allow-origin=https://a.example", f"--allow-origin={origin}", "--api-key=k")
    assert allowed(listed, "OPTIONS", origin)["Access-Control-Allow-Headers"] == "x-a, x-b"
    assert listed.call("OPTIONS", CHAT, headers={"Origin": origin}).status == 200
    assert allowed(listed, "POST", origin) == {"Access-Control-Allow-Origin": origin}
    assert allowed(listed, "OPTIONS", f"{origin}.org") == {}
    assert allowed(serve("--allow-origin=*"), "POST", origin) == {"Access-Control-Allow-Origin": origin}


def test_the_chat_page_names_no_outside_asset(server):
    page = server.get("/")
    assert page.body.startswith(b"<!doctype html>")
    assert b"://" not in page.body
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_vllms_flags_are_aliases(cli, tiny):
    def plan(*flags):
        return {name: value for name, value in cli.json("info", tiny, "--json", *flags)[0].items() if "max" in name}

    theirs = plan("--max-model-len=100", "--max-num-seqs=3", "--tensor-parallel-size=1")
    assert theirs == plan("--max-context=100", "--max-batch=3") != plan()
    assert "--memory-fraction" in cli.error("serve", tiny, "--gpu-memory-utilization=2", status=2)
    assert "--tp 3 does not divide" in cli.error("info", tiny, "--tensor-parallel-size=3")


@pytest.mark.parametrize(
    "flag",
    ["--port=65536", "--max-queue=-1", "--drain-timeout=nan", "--allow-origin=https://a.example/", "--api-key=a b"],
)
def test_a_bad_flag_is_named(cli, tiny, flag):
    assert flag.partition("=")[0] in cli.error("serve", tiny, flag, status=2)


def test_an_empty_key_does_not_open_the_server(launch, command):
    server = launch(command, TESSERA_API_KEY="")
    assert (server.wait(), "TESSERA_API_KEY" in server.log()) == (2, True)


@pytest.mark.hub
def test_a_real_model_chats(smol):
    client = smol.client()
    assert [model.id for model in client.models.list()] == [SMOL]
    request = {"model": SMOL, "messages": [user("What is the capital of France?")], "temperature": 0, "max_tokens": 12}
    [plain] = client.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices
    assert "Paris" in plain.message.content
    assert all(sum(math.exp(top.logprob) for top in one.top_logprobs) <= 1.0001 for one in plain.logprobs.content)
    with client.chat.completions.stream(**request) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == plain.message.content


@pytest.mark.hub
def test_a_real_model_streams_whole_characters(smol):
    client = smol.client()
    request = {"model": SMOL, "prompt": "🦙 🦙 🦙 🦙 🦙", "temperature": 0, "max_tokens": 9}
    plain = client.completions.create(**request).choices[0].text
    assert "🦙" in plain
    assert joined(client.completions.create(**request, stream=True), lambda choice: choice.text) == [plain]
    tokens = smol.post("/tokenize", {"prompt": plain}).json()["tokens"]
    assert smol.post("/detokenize", {"tokens": tokens}).json()["prompt"] == plain


@pytest.mark.hub
def test_a_real_model_fills_a_schema(smol):
    properties = {"capital": {"enum": ["Lyon", "Paris"]}}
    schema = {"type": "object", "properties": properties, "required": ["capital"], "additionalProperties": False}
    answer = smol.client().chat.completions.create(
        model=SMOL,
        messages=[user("What is the capital of France?")],
        temperature=0,
        max_tokens=40,
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    )
    assert json.loads(answer.choices[0].message.content) == {"capital": "Paris"}
