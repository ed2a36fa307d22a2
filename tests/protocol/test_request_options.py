"""The options of a request, from a line of `batch` to its response, on a tiny model whose tokens are bytes."""

import json
import shutil

import pytest
from cli_support import CONTEXT, TEMPLATE, Program, json_lines, user, write_checkpoint

MARKER = 256  # a special token, which a test may respell
FORMATS = ["hermes", "qwen3-coder", "llama3", "mistral", "mistral-args"]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["1", "2"]}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}
VALUES = [{"unit": unit, "exact": exact} for unit in "12" for exact in (True, False)]
TOOLS = [
    {"type": "function", "function": {"name": "measure", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping"}},
]
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    write_checkpoint(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def cli(tessera, tmp_path):
    return Program(tessera, tmp_path / "hub")


@pytest.fixture
def batch(cli, model):
    def run(requests, *flags, status=0):
        return cli.json("batch", model, "-", "--threads", 1, *flags, stdin=json_lines(requests), status=status)

    return run


def chat(**fields):
    return {"messages": [user("hi")], **fields}


def named(name):
    return {"type": "function", "function": {"name": name}}


def respell_marker(model, spelling):
    path = model / "tokenizer.json"
    path.write_text(path.read_text().replace("<|start|>", spelling))


def calls_of(response):
    (choice,) = response["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    calls = choice["message"]["tool_calls"]
    assert all(len(call["id"]) == 9 and call["id"].isalnum() for call in calls)
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def test_log_probabilities_are_transformers_in_every_form(batch, model):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    text = "añ b"
    echoed, scored, listed, talked = batch(
        [
            {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": 3},
            {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": 0},
            {"prompt": text, "prompt_logprobs": 1, "max_tokens": 1},
            chat(logprobs=True, top_logprobs=3, max_tokens=3, temperature=1, seed=1, presence_penalty=2),
        ]
    )
    reference = AutoModelForCausalLM.from_pretrained(model)

    def truth(response):
        ids = response["prompt_token_ids"] + response["choices"][0]["token_ids"]
        rows = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach()
        return rows, [rows[i, token].item() for i, token in enumerate(ids[1:])]

    rows, expected = truth(echoed)
    choice = echoed["choices"][0]
    logprobs = choice["logprobs"]
    assert choice["text"] == text + "".join(logprobs["tokens"][-3:])
    assert logprobs["tokens"][:-3] == ["a", "bytes:\\xc3", "bytes:\\xb1", " ", "b"]
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    assert logprobs["text_offset"] == [0, 1, 1, 2, 3, 4, 5, 6]
    for row, token, own, top in zip(rows, logprobs["tokens"][1:], expected, logprobs["top_logprobs"][1:], strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
        assert top[token] == pytest.approx(own, abs=1e-4)

    choice = scored["choices"][0]
    assert (choice["text"], choice["finish_reason"], scored["usage"]["completion_tokens"]) == (text, "length", 0)
    assert choice["logprobs"] == {key: values[:-3] for key, values in logprobs.items()}

    first, *entries = listed["choices"][0]["prompt_logprobs"]
    assert first is None
    for row, token, entry in zip(rows[:4], listed["prompt_token_ids"][1:], entries, strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert entry[str(row.argmax().item())]["rank"] == 1

    rows, expected = truth(talked)
    content = talked["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in content] == pytest.approx(expected[-3:], abs=1e-4)
    spelled = bytes(byte for entry in content for byte in entry["bytes"])
    assert spelled.decode(errors="replace") == talked["choices"][0]["message"]["content"]
    for row, entry in zip(rows[-3:], content, strict=True):
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_each_prompt_gets_n_choices_in_order(batch):
    options = {"max_tokens": 6, "temperature": 1, "seed": 5, "n": 2}
    both, one, other = batch([{"prompt": prompt, **options} for prompt in (["ab", [70, 71]], "ab", [70, 71])])
    assert [choice["index"] for choice in both["choices"]] == [0, 1, 2, 3]
    assert [c["token_ids"] for c in both["choices"]] == [c["token_ids"] for c in one["choices"] + other["choices"]]
    assert one["choices"][0]["token_ids"] != one["choices"][1]["token_ids"]
    assert both["choices"][3]["prompt_token_ids"] == [70, 71]
    for key in ("prompt_tokens", "completion_tokens"):
        assert both["usage"][key] == one["usage"][key] + other["usage"][key]


def test_a_batch_of_prompt_lists_resumes(cli, model, tmp_path):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_bytes(json_lines([{"prompt": ["a", "b"], "n": 2, "max_tokens": 1}]))
    command = ["batch", model, requests, "--output", output, "--resume"]
    cli(*command)
    written = shutil.copy(output, tmp_path / "first.jsonl").read_bytes()
    cli(*command)
    assert output.read_bytes() == written
    requests.write_bytes(json_lines([{"prompt": ["a", "c"], "n": 2, "max_tokens": 1}]))
    assert "does not answer" in cli.error(*command)


def test_bias_and_penalties_reach_the_engine(batch):
    base = {"prompt": "a", "max_tokens": 20}
    extras = [{}, {"logit_bias": {"0": 100}}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
    plain, biased, present, frequent = (r["choices"][0]["text"] for r in batch([base | extra for extra in extras]))
    assert biased == "!" * 20
    assert len(set(present)) > len(set(plain)) < len(set(frequent))


def test_errors_say_which_field_and_which_kind(batch):
    cases = [
        ({"prompt": "x" * CONTEXT}, "prompt", f"maximum context length is {CONTEXT} tokens"),
        ({"messages": [user("x" * 100 * CONTEXT)]}, "messages", f"maximum context length is {CONTEXT} tokens"),
        (chat(tools=TOOLS), "tools", "--tool-format"),
        (chat(structured_outputs={"regex": "("}), "structured_outputs", ""),
        ({"prompt": "a", "logit_bias": {"191222": 1}}, None, "191222"),
        ({"prompt": ["x" * 250] * 8, "n": 128, "prompt_logprobs": 20}, None, "may list at most"),
    ]
    errors = [response["error"] for response in batch([request for request, _, _ in cases], status=3)]
    for error, (_, param, words) in zip(errors, cases, strict=True):
        assert (error["type"], error["param"]) == ("invalid_request_error", param)
        assert words in error["message"]
    assert [error["code"] for error in errors[:3]] == ["context_length_exceeded"] * 2 + [None]


def test_each_kind_of_structured_output_binds(batch):
    requests = [
        chat(response_format=AS_SCHEMA),
        {"prompt": "a", "structured_outputs": {"json": SCHEMA}},
        {"prompt": "a", "structured_outputs": {"regex": "7{3}"}},
        {"prompt": "a", "structured_outputs": {"choice": ["YES", "NO"]}},
        {"prompt": "a", "structured_outputs": {"grammar": 'root ::= "(" "é" ")"'}},
        {"prompt": "a", "response_format": {"type": "json_object"}, "logit_bias": {str(ord("}") - 33): 100}},
    ]
    choices = [response["choices"][0] for response in batch(requests)]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert json.loads(choices[0]["message"]["content"]) in VALUES
    schema, regex, choice, grammar, any_object = (choice["text"] for choice in choices[1:])
    assert json.loads(schema) in VALUES
    assert (regex, grammar, json.loads(any_object)) == ("777", "(é)", {})
    assert choice in ("YES", "NO")


@pytest.mark.parametrize("tool_format", FORMATS)
def test_forced_calls_are_written_in_the_format_and_parse_back(batch, model, tool_format):
    respell_marker(model, "[TOOL_CALLS]" if "mistral" in tool_format else "<tool_call>")
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("<|start|>", ""))
    measure, ping, required, unused, missing = batch(
        [
            chat(tools=TOOLS, tool_choice=named("measure")),
            chat(tools=TOOLS, tool_choice=named("ping")),
            chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False),
            chat(tools=TOOLS, max_tokens=4),
            chat(tools=TOOLS, tool_choice=named("other")),
        ],
        *("--tool-format", tool_format),
        status=3,
    )
    measured = [[("measure", value)] for value in VALUES]
    assert calls_of(measure) in measured
    assert calls_of(ping) == [("ping", {})]
    assert calls_of(required) in [*measured, [("ping", {})]]
    assert len(unused["choices"][0]["message"]["content"]) == 4
    assert missing["error"]["param"] == "tool_choice"


def test_a_format_binds_only_after_the_reasoning(cli, batch, model):
    respell_marker(model, "</think>")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    ends_at_once = {"logit_bias": {str(MARKER): 100}}
    thinking, answered, called = batch(
        [
            chat(response_format=AS_SCHEMA, max_tokens=5),
            chat(response_format=AS_SCHEMA, **ends_at_once),
            chat(tools=TOOLS, tool_choice=named("ping"), **ends_at_once),
        ],
        *("--tool-format", "hermes"),
    )
    message = thinking["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"]
    assert (len(message["reasoning"]), message["reasoning"].isalpha(), message["content"]) == (5, True, "")
    assert json.loads(answered["choices"][0]["message"]["content"]) in VALUES
    assert calls_of(called) == [("ping", {})]
    assert cli("run", model, "hi", "--max-tokens", 5).stdout.decode() == message["reasoning"] + "\n"
