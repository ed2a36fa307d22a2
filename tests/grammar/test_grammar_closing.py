"""JSON is closed before its tokens run out, and is left alone until then."""

import json

import pytest
from grammar_support import check_walks

ROW = {
    "type": "object",
    "properties": {"identifier": {"type": "string", "format": "uuid"}, "note": {"type": "string"}},
    "required": ["identifier", "note"],
}
SCHEMAS = [
    {"type": "object"},
    {"type": "string", "minLength": 20, "maxLength": 300},
    {"type": "string", "pattern": "^[a-z]+@[a-z]+\\.(com|org)$"},
    {"type": "array", "items": ROW},  # one comma asks for some 60 bytes more
    {"type": "array", "items": {"type": "number"}, "minItems": 30, "maxItems": 500},
    {"type": "array", "items": {"type": "array", "items": {"$ref": "#"}}},
    {"properties": {"text": {"type": "string"}, "row": ROW, "ok": {"type": "boolean"}}, "required": ["text", "ok"]},
]
NOTE = {"properties": {"note": {"type": "string"}, "id": {"type": "integer"}}, "required": ["note", "id"]}


@pytest.fixture(params=["grammars", "wide_grammars"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_reply_that_rambles_ends_in_time_and_is_valid(driver, schema):
    for max_tokens in (65, 100):
        check_walks(driver, schema, count=4, max_tokens=max_tokens)


@pytest.mark.parametrize(("start", "end"), [("<think>", "</think>"), ("", "</think>"), ("[THINK]", "[/THINK]")])
def test_the_answer_is_closed_but_is_not_forced_on_reasoning(driver, start, end):
    job = {"schema": NOTE, "reasoning_start": start, "reasoning_end": end, "max_tokens": 60}
    prose = "the quick brown fox, " * 30
    assert driver.accepts_ids(driver.encode(start + prose)[:60], **job)
    for thoughts in [f"{start}hm{end}", *([""] if start else [])]:
        ids = driver.encode(thoughts + '{"note": "' + prose)
        assert driver.accepts_ids(ids[:35], **job)
        assert not driver.accepts_ids(ids[:60], **job)


def test_a_reply_with_a_few_tokens_to_spare_is_left_alone(driver):
    text = json.dumps({"note": "the quick brown fox, " * 3, "id": 12})
    num_tokens = len(driver.encode(text)) + 1
    assert driver.accepts(text, schema=NOTE, max_tokens=num_tokens + 5)
    assert not driver.accepts(text, schema=NOTE, max_tokens=num_tokens - 5)


def test_a_reply_that_cannot_end_in_time_is_left_alone(driver):
    assert driver.accepts('{ "note": "the quick brown fox", "id": 12 }', schema=NOTE, max_tokens=3)


def test_an_ending_that_a_long_string_ruled_out_does_not_fail_the_reply(driver):
    short = {"properties": {"note": {"type": "string", "maxLength": 3}}, "required": ["note"]}
    answer = driver.ask(schema={"anyOf": [short, NOTE]}, max_tokens=30, walks=4)
    assert all(isinstance(ids, list) for ids in answer["walks"]), answer


def test_a_tool_call_is_not_closed_early(grammars):
    call = json.dumps({"note": "the quick brown fox, " * 9, "id": 12})
    tools = [["write", "", json.dumps(NOTE), ""]]
    assert grammars.accepts(call, tools=tools, max_tokens=30)
    assert grammars.accepts(call, schema=NOTE, or_calls={"tools": tools}, max_tokens=30)
