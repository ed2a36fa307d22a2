"""Checkpoint folders and published templates give the prompts that transformers' apply_chat_template gives."""

import json
import shutil

import pytest

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Weather where t > 0 & 天气 isn\'t "bad".\nSecond line.',
        "parameters": {
            "type": "object",
            "properties": {
                "place": {"type": "string", "description": "A <city>"},
                "unit": {"type": "string", "enum": ["c", "f"], "description": "Unit", "default": "c"},
                "days": {"type": "integer", "description": "How many", "minimum": 1, "maximum": 2**64 - 1},
                "margin": {"type": "number", "description": "Margin", "default": 1e-07, "nullable": True},
            },
            "required": ["place"],
        },
    },
}
NESTED = {
    "type": "function",
    "function": {
        "name": "book",
        "description": "Books things",
        "parameters": {
            "type": "object",
            "properties": {
                "tags": {"type": "array", "description": "Tags", "items": {"type": "string"}},
                "any": {"type": "array", "description": "Anything"},
                "either": {"type": ["string", "null"], "description": "Either"},
                "one": {"oneOf": [{"type": "string"}, {"type": "number", "description": "N"}], "description": "One"},
                "guests": {
                    "type": "array",
                    "description": "Guests",
                    "items": {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]},
                },
                "room": {"type": "object", "description": "Room", "properties": {"view": {"type": "boolean"}}},
            },
        },
    },
}
BARE = {
    "type": "function",
    "function": {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
}
COHERE = {
    "name": "search",
    "description": "Searches",
    "parameter_definitions": {"query": {"description": "What", "type": "str", "required": True}},
}
ARGUMENTS = {"place": "北京 <&>", "days": 2, "more": {"z": [1.0, None, True], "a": "it's"}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*arguments, content=""):
    functions = [{"name": "get_weather", "arguments": each} for each in arguments]
    tool_calls = [{"id": f"call0000{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
    return says("assistant", content, tool_calls=tool_calls)


def result(index, content='{"t": 21.5, "sky": "晴"}'):
    return says("tool", content, tool_call_id=f"call0000{index}", name="get_weather")


SYSTEM = says("system", " Be brief.\n")
USER = says("user", "\u3000Héllo 🦙 {{ x }} <b>'&\"\r\n")
ANSWER = says("assistant", " Hi!\n")
CONVERSATIONS = [
    [USER],
    [says("user", "")],
    [SYSTEM],
    [SYSTEM, USER],
    [says("system", "/no_think Be brief."), USER],
    [says("developer", "Be kind."), USER],
    [USER, ANSWER],
    [SYSTEM, USER, ANSWER, says("user", "More"), ANSWER, USER],
    [USER, USER],
    [ANSWER, USER],
    [USER, ANSWER, SYSTEM, USER],
    [USER, says("assistant", "<think>\nHm.\n</think>\n\nYes."), USER, says("assistant", "<think>So</think>No")],
    [USER, says("assistant", "Yes.", reasoning_content="Hm.", thinking="Hm.", reasoning="Hm.")],
    [says("user", [{"type": "text", "text": " One "}, {"type": "image"}, {"type": "text", "text": "two"}])],
    [USER, calls(ARGUMENTS)],
    [SYSTEM, USER, calls(ARGUMENTS), result(0)],
    [USER, calls(ARGUMENTS, content=None), result(0), ANSWER, USER],
    [USER, calls(json.dumps(ARGUMENTS), content=None), result(0, "21"), ANSWER, USER],
    [USER, calls(json.dumps(ARGUMENTS), "{}", content="Looking."), result(0), result(1)],
    [USER, calls(ARGUMENTS, {}, content="Looking."), result(0), result(1, {"t": [1]}), ANSWER],
    [USER, result(0)],
]
SETTINGS = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": False},
    {"add_generation_prompt": True, "tools": []},
    {"add_generation_prompt": True, "tools": [WEATHER]},
    {"add_generation_prompt": False, "tools": [WEATHER, NESTED, BARE]},
    {"add_generation_prompt": True, "tools": [COHERE]},
    {"add_generation_prompt": True, "variables": {"enable_thinking": False, "bos_token": "<mine>"}},
    {
        "add_generation_prompt": True,
        "tools": [WEATHER],
        "variables": {
            "enable_thinking": True,
            "thinking": True,
            "reasoning_effort": "high",
            "tools_in_user_message": False,
            "builtin_tools": ["browser", "python", "code_interpreter", "get_weather"],
        },
    },
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def write_checkpoint(folder, files):
    """A folder that transformers can load: these files, and a tokenizer of one token."""
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": []}
    for name, content in {"tokenizer.json": {"added_tokens": [], "model": model}, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def load(folder):
    from transformers import TokenizersBackend

    return TokenizersBackend.from_pretrained(folder)


def transformers_text(tokenizer, case):
    """None where transformers raises."""
    try:
        return tokenizer.apply_chat_template(
            case["messages"],
            tools=case.get("tools"),
            add_generation_prompt=case["add_generation_prompt"],
            tokenize=False,
            **case.get("variables", {}),
        )
    except Exception:
        return None


def chat(folder, messages=(USER,), **settings):
    return {"folder": folder, "messages": list(messages), "add_generation_prompt": True, **settings}


def test_every_published_template_matches_transformers(render, corpus, tmp_path):
    folders = []
    for path in sorted(corpus.glob("chat_templates/*.jinja")):
        folders.append(write_checkpoint(tmp_path / path.stem, {"tokenizer_config.json": TOKENS}))
        shutil.copy(path, folders[-1] / "chat_template.jinja")
    for path in sorted(corpus.glob("*/*/tokenizer_config.json")):
        if json.loads(path.read_bytes()).get("chat_template"):
            folders.append(write_checkpoint(tmp_path / path.parent.parent.name / path.parent.name, {}))
            shutil.copy(path, folders[-1])
    assert folders

    for folder in folders:
        tokenizer = load(folder)
        cases = [chat(folder, messages, **settings) for messages in CONVERSATIONS for settings in SETTINGS]
        before = [transformers_text(tokenizer, case) for case in cases]
        assert sum(text is not None for text in before) > len(cases) // 8, folder.name
        for case, expected, ours in zip(cases, before, render(*cases), strict=True):
            if ours.get("text") != expected:  # a template may print the date, which may just have changed
                assert ours.get("text") == transformers_text(tokenizer, case), (case, ours.get("error"))


PRINTS_TOKENS = "{{ [bos_token, eos_token, pad_token, image_token, boi_token, add_bos_token, tools, documents] }}"
NAMED = [
    {"name": "default", "template": "plain"},
    {"name": "tool_use", "template": "tools"},
    {"name": "rag", "template": "{%"},
]
LAYOUTS = {
    "string": {"tokenizer_config.json": {**TOKENS, "pad_token": None, "chat_template": PRINTS_TOKENS}},
    "named list": {"tokenizer_config.json": {"chat_template": NAMED}},
    "file first": {"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": "a\r\n{{ 1 }}\r\n"},
    "two files": {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
    "token objects": {
        "chat_template.jinja": PRINTS_TOKENS,
        "tokenizer_config.json": {
            "bos_token": {"__type": "AddedToken", "content": "<b>"},
            "add_bos_token": True,
            "image_token": "<image>",
            "extra_special_tokens": {"boi_token": "<boi>"},
        },
    },
    "older map": {
        "chat_template.jinja": PRINTS_TOKENS,
        "tokenizer_config.json": TOKENS,
        "special_tokens_map.json": {"eos_token": {"content": "<e>", "lstrip": False}, "pad_token": "<p>"},
    },
    "older map is stale": {
        "chat_template.jinja": PRINTS_TOKENS,
        "tokenizer_config.json": {**TOKENS, "added_tokens_decoder": {}},
        "special_tokens_map.json": {"eos_token": "<e>"},
    },
    **{
        name: {"chat_template.jinja": PRINTS_TOKENS, "tokenizer_config.json": {"tokenizer_class": name}}
        for name in ("GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer")
    },
    **{name: {"chat_template.jinja": PRINTS_TOKENS, "config.json": {"model_type": name}} for name in ("gpt2", "qwen2")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folder_is_read_as_transformers_reads_it(render, tmp_path, layout):
    from transformers import AutoTokenizer

    files = LAYOUTS[layout]
    write_checkpoint(tmp_path, files)
    names_a_class = "config.json" in files or "tokenizer_class" in files.get("tokenizer_config.json", {})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path) if names_a_class else load(tmp_path)
    cases = [chat(tmp_path), chat(tmp_path, tools=[BARE])]
    assert render(*cases) == [{"text": transformers_text(tokenizer, case)} for case in cases]


def test_a_processors_template_is_the_last_resort(render, tmp_path):
    write_checkpoint(tmp_path, {"chat_template.json": {"chat_template": "processor"}})
    assert render(chat(tmp_path)) == [{"text": "processor"}]
    write_checkpoint(tmp_path, {"tokenizer_config.json": {"chat_template": "tokenizer"}})
    assert render(chat(tmp_path)) == [{"text": "tokenizer"}]


def test_replacement_with_a_byte_order_mark_stands_in_for_a_broken_template(render, tmp_path):
    files = {"tokenizer_config.json": TOKENS, "chat_template.jinja": "\n{% if %}", "mine": "\ufeff{{ bos_token }}\r\n"}
    write_checkpoint(tmp_path, files)
    broken, replaced = render(chat(tmp_path), chat(tmp_path, replacement=tmp_path / "mine"))
    assert "chat_template.jinja, line 2" in broken["error"]
    assert "--chat-template" in broken["error"]
    assert replaced == {"text": "<s>"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no chat template"),
        ({"chat_template": 7}, "must be a string, or a list"),
        ({"chat_template": NAMED[1:]}, "named default"),
        ({"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        ('{"chat_template": ', "not valid JSON"),
    ],
)
def test_unusable_template_says_why(render, tmp_path, config, message):
    write_checkpoint(tmp_path, {"tokenizer_config.json": config})
    assert message in render(chat(tmp_path))[0]["error"]
