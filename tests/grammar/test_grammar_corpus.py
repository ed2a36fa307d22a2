"""Published schemas: each is enforced or refused by keyword, and its example can be generated."""

import json
import re

import pytest
from grammar_support import check_walks, run_batch, validator_for

# Keys that an example has and its schema does not declare. They are valid, but are never generated.
UNDECLARED = {"tmlanguage": ["$schema"]}


@pytest.fixture(scope="module")
def schemas(corpus):
    paths = sorted((corpus / "json_schemas").glob("*.schema.json"))
    return {path.name.removesuffix(".schema.json"): json.loads(path.read_text()) for path in paths}


@pytest.fixture(scope="module")
def refusals(grammars, schemas):
    answers = {name: grammars.ask(schema=schema) for name, schema in schemas.items()}
    return {name: answer["error"] for name, answer in answers.items() if "error" in answer}


def test_every_tool_and_half_the_rest_are_enforced(grammars, schemas, refusals):
    others = [name for name in schemas if not name.startswith("tool-")]
    assert 0 < len(others) < len(schemas)
    assert set(refusals) <= set(others)
    assert len(refusals) <= len(others) / 2
    for name in schemas.keys() - refusals.keys():
        check_walks(grammars, schemas[name])


def test_a_reply_that_rambles_is_closed_in_time(grammars, schemas, refusals):
    for name in schemas.keys() - refusals.keys():
        check_walks(grammars, schemas[name], count=4, max_tokens=250)


def test_a_refusal_names_a_keyword_that_is_there(schemas, refusals):
    for name, error in refusals.items():
        keyword, pointer = re.search("`(.+?)` at #(.*) cannot be enforced", error).groups()
        node = schemas[name]
        for step in pointer.split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step]
        assert keyword in node, error


def property_lists(node):
    if isinstance(node, dict) and isinstance(node.get("properties"), dict):
        yield list(node["properties"])
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else []:
        yield from property_lists(child)


def in_schema_order(value, lists):
    """Sorts each object's keys by the list of properties that has most of them."""
    if isinstance(value, list):
        return [in_schema_order(item, lists) for item in value]
    if not isinstance(value, dict):
        return value
    order = max(lists, key=lambda names: (len(value.keys() & names), -len(names))) + list(value)
    return {key: in_schema_order(value[key], lists) for key in sorted(value, key=order.index)}


def test_examples_can_be_generated(grammars, corpus, schemas, refusals):
    stopped = {}
    paths = [path for path in (corpus / "json_schemas/examples").iterdir() if path.stem not in refusals]
    assert paths
    for path in paths:
        schema, example = schemas[path.stem], json.loads(path.read_text())
        validator_for(schema).validate(example)
        for key in UNDECLARED.get(path.stem, []):
            del example[key]
        text = json.dumps(in_schema_order(example, list(property_lists(schema))), indent=2, ensure_ascii=False)
        ids = grammars.encode(text) + grammars.end_ids[:1]
        [passed] = grammars.ask(schema=schema, texts=[ids])["passed"]
        if passed < len(ids):
            stopped[path.stem] = grammars.tokenizer.decode(ids[: passed + 20])[-200:]
    assert not stopped


@pytest.mark.hub
@pytest.mark.acceptance
def test_a_small_model_finishes_with_valid_output(tessera, schemas, refusals):
    options = {"temperature": 0, "max_tokens": 600}
    requests = [
        {"ask": f"Write a very short {name} as JSON.", "structured_outputs": {"json": schema}} | options
        for name, schema in schemas.items()
    ]
    for (name, schema), response in zip(schemas.items(), run_batch(tessera, requests), strict=True):
        if name in refusals:
            assert refusals[name] in response["error"]["message"]
        else:
            [choice] = response["choices"]
            assert choice["finish_reason"] == "stop", name
            validator_for(schema).validate(json.loads(choice["message"]["content"]))
