"""Each kind of constraint, from a request to its response."""

import json
import re

import pytest
from grammar_support import run_batch, validator_for

CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}


@pytest.mark.hub
def test_replies_are_valid_and_a_refusal_harms_no_other(tessera):
    requests = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": CITY}}, "n": 2},
        {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
        {"structured_outputs": {"regex": r"\d{3}-[é中]{2}"}},
        {"structured_outputs": {"choice": ["Paris", "Rome"]}},
        {"structured_outputs": {"grammar": 'root ::= [A-Z] [a-z]{1,5} "!"'}},
        {"tools": [{"type": "function", "function": {"name": "plan", "parameters": CITY}}]}
        | {"tool_choice": "required", "parallel_tool_calls": False},
    ]
    requests = [request | {"ask": "Plan a trip.", "temperature": 1, "seed": 1} for request in requests]
    schema, refused, *others = run_batch(tessera, requests, "--tool-format", "hermes")

    assert "`uniqueItems`" in refused["error"]["message"]
    assert [choice["finish_reason"] for choice in schema["choices"]] == ["stop", "stop"]
    for choice in schema["choices"]:
        validator_for(CITY).validate(json.loads(choice["message"]["content"]))

    *texts, call = (response["choices"][0] for response in others)
    for choice, pattern in zip(texts, [r"\d{3}-[é中]{2}", "Paris|Rome", "[A-Z][a-z]{1,5}!"], strict=True):
        assert choice["finish_reason"] == "stop"
        assert re.fullmatch(pattern, choice["message"]["content"])
    [function] = (entry["function"] for entry in call["message"]["tool_calls"])
    assert function["name"] == "plan"
    validator_for(CITY).validate(json.loads(function["arguments"]))
