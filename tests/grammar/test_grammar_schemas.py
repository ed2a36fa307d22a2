"""Whatever a schema's grammar lets through is valid, and what it cannot enforce is refused by keyword."""

import json
import random
import re

import jsonschema
import pytest
from grammar_support import check_walks, validator_for

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tagged(tag, **properties):
    return record(["kind"], kind={"const": tag}, **properties)


# Each schema, with values that it must be able to spell.
ENFORCED = [
    (True, [None, 1.5, "a", [1, {"b": []}]]),
    ({"type": "object", "properties": {}}, [{}]),
    ({"type": "object"}, [{}, {"a": {"b": [1, None]}, "c": "d"}]),
    ({"type": ["string", "null"], "maxLength": 2}, [None, "", "中🦙", "\n"]),
    ({"type": "string", "minLength": 3, "maxLength": 3}, ["abc", "\n\n\n"]),
    ({"type": "array", "items": {"anyOf": [STRING | {"maxLength": n} for n in (1, 4)]}}, [["a", "abcd", "abcd"]]),
    ({"type": "string", "minLength": 3}, ["abc", "a" * 200]),
    ({"type": "string", "minLength": 130, "maxLength": 140}, ["é" * 130, "a" * 140]),
    ({"type": "string", "maxLength": 100_000_000}, ["", "a" * 500]),
    ({"type": "string", "maxLength": 1e300}, ["abc"]),
    ({"type": "string", "pattern": "b+"}, ["abbcd"]),
    ({"type": "string", "pattern": r'^["\\\n\x01]+$'}, ['"\\\n\x01']),
    ({"type": "string", "pattern": "^a|b$", "minLength": 2, "maxLength": 4}, ["axyz", "xb"]),
    ({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083}, ["https://example.com/" + "a" * 90]),
    ({"type": "string", "format": "password"}, ["anything"]),
    (STRING | {"format": "email", "pattern": ZOD_EMAIL}, ["first.last@example.com"]),
    (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.50", ".5"]),  # pydantic's Decimal
    (STRING | {"pattern": "^(?=.*a)(?!ab|b)[a-c]{2}"}, ["ca", "ccxa", "aab"]),
    (STRING | {"pattern": "^[^<>]*$", "maxLength": 1000}, ["", "a\n" + "é" * 990]),
    (record(**{f"u{i}": STRING | {"format": "uri", "maxLength": 2083} for i in range(20)}), [{"u19": "a:b"}]),
    (record(**{name: STRING | {"pattern": f"^{name}$"} for name in "ab"}, c=STRING), [{"a": "a", "b": "b", "c": ""}]),
    ({"type": "integer", "minimum": -17, "exclusiveMaximum": 230}, [-17, 0, 99, 229]),
    ({"type": "integer", "minimum": 2**63 - 2, "maximum": 2**63 + 1}, [2**63 - 2, 2**63 + 1]),
    ({"type": "integer", "minimum": 0.5, "multipleOf": 7}, [7, 1001]),
    ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.001, 0.999]),
    ({"type": "number", "minimum": -1.25, "maximum": -1.2}, [-1.25, -1.2, -1.2001]),
    ({"type": "number", "minimum": 1e-300, "maximum": 1e300}, [0.0001, 10**18]),
    ({"$schema": DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, [2, 3]),
    ({"type": "string", "enum": ["a", 1, None, "long", 'q"é'], "maxLength": 3}, ["a", 'q"é']),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "items": {"const": 0}, "minItems": 200, "maxItems": 10**6}, [[0] * 200]),
    ({"type": "array", "maxItems": 0}, [[]]),
    ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[1]]),
    ({"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 1}, [["a"], ["a", 1]]),
    ({"$schema": DRAFT_7, "type": "array", "items": [STRING], "additionalItems": INTEGER}, [[], ["a", 1, 2]]),
    (record(["b", "other"], a=STRING, b=INTEGER, never=False), [{"b": 1, "other": []}, {"a": "", "b": 1, "other": 1}]),
    (record(**{'q"\\\n': INTEGER, "": STRING}), [{'q"\\\n': 1, "": ""}]),
    (record(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 1, "maxProperties": 2}, [{"b": 1}, {"a": 1, "c": 2}]),
    (record(a=INTEGER) | {"additionalProperties": STRING, "propertyNames": {"pattern": "^a{1,2}$"}}, [{"aa": ""}]),
    ({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "minProperties": 1}, [{"y": 1}]),
    (
        {
            "type": "object",
            "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5, "maximum": 6}},
            "propertyNames": {"pattern": "^[ab]{1,2}$"},
            "additionalProperties": {"type": "null"},
        },
        [{"a": 1, "ab": 5, "b": "x", "ba": None}],
    ),
    ({"allOf": [record(["a"], a=INTEGER), record(a={"minimum": 3}, b=STRING)]}, [{"a": 3, "b": ""}]),
    (record(a=INTEGER, b=STRING) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": ""}]),
    (record(a=INTEGER, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": ""}]),
    ({"anyOf": [{}, {"type": "null"}]}, [None, "a", {"a": 1}]),
    ({"oneOf": [tagged(i, x=INTEGER) for i in range(40)]}, [{"kind": 0}, {"kind": 39, "x": 1}]),
    ({"oneOf": [{"const": i, "title": "a number"} for i in range(300)]}, [0, 299]),
    ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, [1, 2.5]),
    ({"oneOf": [{"type": "array", "items": STRING}, {"type": "array", "items": INTEGER}]}, [["a"], [1]]),
    ({"type": "string", "pattern": "^[ab]$", "not": {"enum": ["a"]}}, ["b"]),
    (
        record(["a"], a={"enum": [1, 2]}, b=STRING)
        | {"if": record(a={"const": 1}), "then": {"required": ["b"]}, "else": {"not": {"required": ["b"]}}},
        [{"a": 1, "b": ""}, {"a": 2}],
    ),
    (record(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}, {"a": 1, "b": 1}]),
    (record(["v"], v=INTEGER, next={"$ref": "#"}), [{"v": 1, "next": {"v": 2, "next": {"v": 3}}}]),
    ({"$defs": {"a/b c": INTEGER, "unused": {"contains": {}}}, "$ref": "#/$defs/a~1b%20c", "minimum": 4}, [4]),
    ({"$schema": DRAFT_7, "definitions": {"a": INTEGER}, "$ref": "#/definitions/a", "minimum": 4}, [3]),
    (record(loop=record(["x"], x={"$ref": "#/properties/loop"})), [{}]),
    (record(contains=STRING, pattern=INTEGER) | {"x-note": {"contains": 1}}, [{"contains": "", "pattern": 1}]),
]

FORMATS = {
    "date": ["2024-02-29", "1999-12-31"],
    "time": ["23:59:59.5+05:30"],
    "date-time": ["2000-02-29T00:00:00Z"],
    "duration": ["P1Y2M3DT4H5M6S", "PT30M", "P2W"],
    "email": ["first.last+tag@mail.example.com"],
    "idn-email": ["a@example.com"],
    "hostname": ["www.my-site.example"],
    "idn-hostname": ["example.com"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::", "2001:db8::1", "1:2:3:4:5:6:7:8"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "uri": ["https://example.com:8080/a%20b?c=d&e#f", "mailto:a@example.com"],
    "uri-reference": ["../a/b?c", "/", "#top", "https://example.com"],
    "iri": ["https://example.com/a"],
    "iri-reference": ["a/b"],
    "uri-template": ["/users/{id}{?page}"],
    "json-pointer": ["", "/a~1b/0"],
    "relative-json-pointer": ["1/a", "0#"],
}

REFUSED = [
    ({"type": "array", "uniqueItems": True}, "`uniqueItems` at # "),
    (record(a={"items": {"contains": STRING}}), "`contains` at #/properties/a/items "),
    ({"unevaluatedProperties": False}, "`unevaluatedProperties`"),
    ({"$dynamicRef": "#a"}, "`$dynamicRef`"),
    ({"pattern": "(a"}, "`pattern`"),
    ({"pattern": "(?!a)b"}, "`pattern`"),
    ({"pattern": "^(?!a)b|c"}, "`pattern`"),
    ({"pattern": "a.{40}$"}, "`pattern`"),
    ({"patternProperties": {"[": {}}}, "`patternProperties`"),
    ({"pattern": "^a+$", "minLength": 10**6}, "`minLength`"),
    ({"format": "regex"}, "`format`"),
    ({"multipleOf": 0.01}, "`multipleOf`"),
    ({"type": "object", "minProperties": 2}, "`minProperties`"),
    ({"oneOf": [STRING | {"format": "date"}, STRING | {"format": "email"}]}, "`oneOf`"),
    ({"type": "integer", "not": {"multipleOf": 2}}, "`not`"),
    ({"$ref": "other.json"}, "`$ref`"),
    ({"$ref": "#/$defs/missing"}, "`$ref`"),
    ({"$ref": "#"}, "`$ref`"),
    ({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}, "`$ref`"),
    (record(a={"$id": "inner", "$defs": {"b": STRING}, "$ref": "#/$defs/b"}), "`$ref`"),
    ({"type": "text"}, "`type`"),
    ({"required": "a"}, "`required`"),
    ({"properties": {"a": 1}}, "`properties`"),
    ({"maxLength": -1}, "`maxLength`"),
    ({"minimum": "1"}, "`minimum`"),
    ({"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]}, "alternatives"),
    (False, "no value"),
    ({"enum": []}, "no value"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value"),
    (record(["a"], a={"$ref": "#"}), "no value"),
    ("[]", "must be an object"),
    ("{", "not valid JSON"),
    ('{"not":' * 200 + "{}" + "}" * 200, "128 levels"),
    ({"description": "a" * 1_000_000}, "longer than 1.0 MB"),
]


def short(value):
    return json.dumps(value)[:60]


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.parametrize(("schema", "values"), ENFORCED, ids=short)
def test_walks_are_valid_and_usual_values_can_be_spelled(grammars, schema, values):
    check_walks(grammars, schema, 40)
    for value in values:
        validator_for(schema).validate(value)
        assert grammars.accepts(compact(value), schema=schema), value


@pytest.mark.parametrize("name", FORMATS)
def test_formats_hold(grammars, name):
    assert name in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    schema = STRING | {"format": name}
    check_walks(grammars, schema, 10 if name.startswith("iri") else 60)
    for value in FORMATS[name]:
        assert grammars.accepts(compact(value), schema=schema), value


@pytest.mark.parametrize(("schema", "cause"), REFUSED, ids=short)
def test_what_cannot_be_enforced_is_refused_by_name(grammars, schema, cause):
    assert cause in grammars.refusal(schema=schema)


def test_bounds_hold_at_every_neighbouring_number(grammars):
    magnitudes = ["0.09", "0.1", "0.10", "0.11", "1", "9", "9.5", "10", "10.0", "19", "100"]
    numbers = ["0", "0.0", *magnitudes, *("-" + magnitude for magnitude in magnitudes)]
    for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        for bound in (-10, -0.1, 0, 0.1, 9.5, 19):
            schema = {"type": "number", keyword: bound}
            spelled = [n for n in numbers if grammars.accepts(n, schema=schema)]
            assert spelled == [n for n in numbers if validator_for(schema).is_valid(json.loads(n))], schema


@pytest.mark.parametrize("maximum", [5, 128, 129, 1000])
def test_a_length_is_counted_exactly(grammars, maximum):
    schema = STRING | {"maxLength": maximum}
    assert grammars.accepts(compact("a\nb"), schema=schema)
    for character in 'a中"':
        assert grammars.accepts(compact(character * maximum), schema=schema) or character == '"'
        assert not grammars.accepts(compact(character * (maximum + 1)), schema=schema)


@pytest.mark.parametrize("pattern", ["^[ab]*$", "^a[ab]+$", "^(ab?)+$", "^(ab)+$", "b$", "^a{1,9}(ba*)?$"])
def test_a_length_holds_beside_a_pattern(grammars, pattern):
    schema = STRING | {"pattern": pattern, "minLength": 3, "maxLength": 71}
    for text in [whole[:length] for whole in ("ab" * 40, "aab" + "a" * 80) for length in (2, 4, 70, 71, 72)]:
        assert grammars.accepts(compact(text), schema=schema) == validator_for(schema).is_valid(text), text
    check_walks(grammars, schema, 4, max_tokens=200)


def test_a_declared_key_cannot_return_as_an_undeclared_one(grammars):
    schema = record(a=INTEGER, é=INTEGER) | {"additionalProperties": True}
    assert grammars.accepts('{"a":1,"ab":"x"}', schema=schema)
    for key in ("a", "é", r"\u0061"):
        assert not grammars.accepts(f'{{"a":1,"{key}":"x"}}', schema=schema)


def test_white_space_is_usual_and_bounded(grammars):
    value = {"a": [1, {"b": []}], "c": {}}
    for indent in (None, 2, 4, "\t"):
        assert grammars.accepts(json.dumps(value, indent=indent))
    for text in ("{\n\n}", "{   }", "{\n" + " " * 33 + "}", "{} ", "[]"):
        assert not grammars.accepts(text)


def test_a_json_object_is_one(grammars):
    assert all(isinstance(json.loads(text), dict) for text in grammars.walks(50))
    assert grammars.accepts(r'{"\ud83e\udd99":"\/"}')
    assert not grammars.accepts(r'{"a":"\ud83e"}')


def test_large_schemas_compile(grammars):
    wide = {f"p{i}": INTEGER for i in range(300)}
    check_walks(grammars, record(wide, **wide), 1)
    check_walks(grammars, {"enum": [f"value {i}" for i in range(5000)]}, 1)
    chain = {f"d{i}": record(next={"$ref": f"#/$defs/d{i + 1}"}) for i in range(1000)}
    check_walks(grammars, {"$defs": chain | {"d1000": INTEGER}, "$ref": "#/$defs/d0"}, 1)


def random_schema(rng, depth):
    """Few names and values, so that keywords meet each other."""

    def child():
        return random_schema(rng, depth - 1)

    def some(options):
        return rng.sample(options, rng.randint(1, 2))

    keywords = {
        "type": lambda: some(["null", "boolean", "integer", "number", "string", "array", "object"]),
        "enum": lambda: some([None, True, 1, 2.5, "a", "ab", [], [1], {}, {"a": 1}]),
        "required": lambda: some(["a", "b", "c"]),
        "pattern": lambda: rng.choice(["^a", "[b-z]$", "^[ab]*$"]),
        "multipleOf": lambda: rng.choice([2, 3]),
        "dependentRequired": lambda: {rng.choice("abc"): some(["a", "b"])},
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        keywords[name] = lambda: rng.choice([-1, 0, 1, 2.5])
    for name in ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"):
        keywords[name] = lambda: rng.randint(0, 2)
    names = rng.sample(sorted(keywords), rng.randint(0, 2)) + ["type"] * rng.randint(0, 1)
    schema = {name: keywords[name]() for name in names}
    for name in rng.sample(LOGIC + PARTS, rng.randint(1, 3)) if depth > 0 else []:
        if name in ("allOf", "anyOf", "oneOf", "prefixItems"):
            schema[name] = [child(), child()]
        elif name in ("properties", "patternProperties", "dependentSchemas"):
            schema[name] = {key: child() for key in some(["a", "b"])}
        elif name == "if":
            schema |= {"if": child(), "then": child(), "else": child()}
        else:
            schema[name] = child() if rng.random() < 0.8 else False
    return schema


LOGIC = ["allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas"]
PARTS = ["properties", "patternProperties", "additionalProperties", "propertyNames", "items", "prefixItems"]


def test_random_schemas_are_enforced_or_refused(grammars):
    num_enforced = 0
    for seed in range(200):
        schema = random_schema(random.Random(seed), 2)
        if error := grammars.ask(schema=schema).get("error"):
            assert re.search("`.+` at #.* cannot be enforced|no value", error), schema
        else:
            check_walks(grammars, schema, 12)
            num_enforced += 1
    assert num_enforced >= 120
