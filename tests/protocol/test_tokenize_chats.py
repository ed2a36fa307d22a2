"""A request as OpenAI's clients send it gives the tokens that transformers gives for the same conversation."""

import json
import shutil
import subprocess

import pytest

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Where t > 0 & 天气",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}},
    },
}
ARGUMENTS = {"city": "北京"}


def conversation(as_sent):
    """`as_sent` has a text in parts, a null content and arguments as a string, none of which transformers mends."""
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS) if as_sent else ARGUMENTS}
    call = {"id": "call00001", "type": "function", "function": function}
    parts = [{"type": "text", "text": "How warm "}, {"type": "text", "text": "is it?"}]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts if as_sent else "How warm is it?"},
        {"role": "assistant", "content": None if as_sent else "", "tool_calls": [call]},
        {"role": "tool", "content": "21 degrees", "tool_call_id": "call00001", "name": "weather"},
        {"role": "assistant", "content": "Mild."},
        {"role": "user", "content": "Thanks."},
    ]


def tokenize(tessera, model, request, *flags):
    command = [tessera, "tokenize", model, *flags]
    return json.loads(subprocess.run(command, input=json.dumps(request).encode(), stdout=subprocess.PIPE).stdout)


def test_published_templates_match_and_warn_of_exactly_what_they_drop(tessera, corpus, tmp_path):
    from transformers import TokenizersBackend

    shutil.copytree(corpus / "tokenizers/llama-2", tmp_path, dirs_exist_ok=True)
    tokenizer = TokenizersBackend.from_pretrained(tmp_path)
    messages = conversation(as_sent=False)
    with_string_arguments = [*messages[:2], {**conversation(as_sent=True)[2], "content": ""}, *messages[3:]]
    outcomes = set()
    for path in sorted(corpus.glob("chat_templates/*.jinja")):
        ours = tokenize(tessera, tmp_path, {"messages": conversation(True), "tools": [TOOL]}, "--chat-template", path)
        for attempt in (messages, with_string_arguments):
            settings = {"tools": [TOOL], "chat_template": path.read_text(), "add_generation_prompt": True}
            try:
                text = tokenizer.apply_chat_template(attempt, tokenize=False, **settings)
            except Exception:
                continue
            assert ours.get("text") == text, (path.name, ours)
            assert ours["tokens"] == tokenizer.apply_chat_template(attempt, **settings)["input_ids"], path.name
            has_call = "北京" in text or json.dumps("北京")[1:-1] in text
            drops = any(message["content"] not in text for message in messages) or not has_call or "A city" not in text
            assert ("warning" in ours) == drops, path.name
            outcomes.add(drops)
            break
        else:
            assert "error" in ours, path.name
    assert outcomes == {False, True}


@pytest.mark.hub
def test_smollm2_chat_has_transformers_tokens(tessera):
    from transformers import AutoTokenizer

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(conversation(False), add_generation_prompt=True)
    assert tokenize(tessera, model, {"messages": conversation(True)})["tokens"] == expected["input_ids"]
