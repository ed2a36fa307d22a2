"""Patterns, choices, EBNF, reasoning and tool calls, and how tokens meet them."""

import json
import re

import pytest
from grammar_support import validator_for

PATTERNS = {
    r"\d{3}-\d{2,}": "123-45",
    r"(?:a|bc)*d+?e?": "abcadde",
    r"^[^\x00-\x7f]{2}\.$": "é🦙.",
    r"[\w.-]+@[a-c\]]\D\W": "a.-@]y!",
    r"(a*)*|(|b){2}": "",
    r"[α-ω中-文]\u00e9.": "βé\t",
    r"(?=.*1)(?!11|2)[1-3]{2,3}": "321",
    r"a{x}(?P<name>b{0})(c{2}){1,2}": "a{x}cccc",
}

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}
SCHEMAS = {"weather": WEATHER, "now": {"type": "object", "properties": {}}}


def tools(before, after):
    return [[name, before.replace("NAME", name), json.dumps(schema), after] for name, schema in SCHEMAS.items()]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_matches_the_whole_reply(grammars, pattern):
    for text in grammars.walks(40, regex=pattern):
        assert re.fullmatch(pattern, text, re.ASCII)
    assert grammars.accepts(PATTERNS[pattern], regex=pattern)


def test_spaces_are_those_of_ecmascript(grammars):
    for character in " \t\n\xa0\u2003\ufeff" + "a\x85\u200b":
        is_space = character not in "a\x85\u200b"
        assert grammars.accepts(character, regex=r"\s") == is_space
        assert grammars.accepts(character, regex=r"\S") != is_space


def test_a_choice_gives_each_option_and_nothing_else(grammars):
    options = ["yes", "yes, but", 'a "b"\\\n\0', "中文", "", "[a-z]"]
    assert set(grammars.walks(300, choice=options)) == set(options)


def test_ebnf_recurses(grammars):
    ebnf = '\ufeff# Token(1) in "a comment\r\n\r\nroot ::= "(" root ")" | digit-s\r\ndigit-s ::= [0-9#"]{1,2} "(=Token"'
    for text in grammars.walks(ebnf=ebnf):
        match = re.fullmatch(r'(\(*)[0-9#"]{1,2}\(=Token(\)*)', text)
        assert len(match[1]) == len(match[2])


def test_ebnf_has_empty_alternatives_and_a_dot(grammars):
    ebnf = 'root ::= a.b ( | "|." |) c\r\na.b ::= | [.|] # |\r\nc ::= "c" | | "d" | # .'
    texts = {a + b + c for a in ("", *".|") for b in ("", "|.") for c in ("", *"cd")}
    assert set(grammars.walks(ebnf=ebnf)) <= texts
    assert all(grammars.accepts(text, ebnf=ebnf) for text in texts)
    for text in ("a", "ab", "a\n🦙", "aé中", "abcd"):
        assert grammars.accepts(text, ebnf='root ::= "a".{1,2}') == (len(text) in (2, 3))


def test_ebnf_that_leads_nowhere_fails_the_reply(grammars):
    assert "no token" in grammars.ask(ebnf='root ::= "a" loop\nloop ::= loop', walks=1)["walks"][0]


def test_a_long_chain_of_rules_compiles(grammars):
    ebnf = "root ::= r0\n" + "".join(f"r{i}::=r{i + 1}\n" for i in range(7000)) + 'r7000 ::= "a"'
    assert grammars.walks(1, ebnf=ebnf) == ["a"]


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"regex": "a(?=b)"}, "lookahead"),
        ({"regex": "(?=a"}, "not closed"),
        ({"regex": "(?<=a)b"}, "lookbehind"),
        ({"regex": r"(a)\1"}, r"escape \1"),
        ({"regex": r"\bx"}, r"escape \b"),
        ({"regex": r"\p{L}"}, r"escape \p"),
        ({"regex": "(?i)a"}, "flags"),
        ({"regex": "a**"}, "repetition of nothing"),
        ({"regex": "a{2,1}"}, "out of order"),
        ({"regex": "[z-a]"}, "out of order"),
        ({"regex": "a)"}, "closes nothing"),
        ({"regex": "a\\"}, "at its end"),
        ({"regex": r"\u12"}, "hexadecimal"),
        ({"regex": "a^b"}, "no text matches"),
        ({"regex": "(" * 10_000}, "64 deep"),
        ({"regex": "((a{999}){999}){999}"}, "too long"),
        ({"regex": ".*a.{20}"}, "4096 states"),
        ({"regex": "(.?){9000}(.?){4000}"}, "too much work"),
        ({"choice": []}, "no options"),
        ({"ebnf": 'start ::= "a"'}, "`root`"),
        ({"ebnf": 'root ::= "a"\nb ::= missing'}, "line 2"),
        ({"ebnf": 'root ::= "a'}, "line 1"),
        ({"ebnf": "root ::= Token (1)"}, "`Token`"),
        ({"ebnf": 'root ::= "a" (="b")'}, "lookahead"),
        ({"ebnf": "root[max_tokens=1] ::= [a]+"}, "options"),
        ({"ebnf": "root ::= tessera-0"}, "reserved"),
        ({"ebnf": "root ::= " + "(" * 5000}, "64 deep"),
        ({"ebnf": "#" * 100_001}, "longer than"),
        ({"ebnf": "root ::= " + '"a"{2}' * 201}, "200 counted"),
        ({"ebnf": "root ::= root"}, "no token"),
        ({"choice": [str(i) for i in range(5001)]}, "5000 options"),
        ({"tools": []}, "no tools"),
        ({"tools": [["f", "", '{"type": "string"}', ""]]}, "tool `f`"),
        ({"tools": [["f", "", '{"contains": {}}', ""]]}, "`contains`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammars, job, cause):
    assert cause in grammars.refusal(**job)


ANY_TEXT = [{"regex": r"[\s\S]*"}, {"ebnf": "root ::= [^a]*"}, {"schema": {"type": "string"}}]


@pytest.mark.parametrize("job", ANY_TEXT, ids=str)
def test_special_tokens_are_never_text(grammars, job):
    quote, special = grammars.encode('"'), grammars.encode("<|user|>")
    assert len(special) == 1
    assert grammars.accepts_ids(quote + grammars.encode("<|user") + grammars.encode("|>"), **job)
    assert not grammars.accepts_ids(quote + special, **job)


@pytest.mark.parametrize("job", ANY_TEXT, ids=str)
def test_bytes_must_form_characters(byte_fallback_grammars, job):
    """Here a byte's token has that byte as its id."""
    for character in "é\u0800\ud7ff\ue000🦙\U0010ffff":
        assert byte_fallback_grammars.accepts_ids([*b'"', *character.encode()], **job)
    for broken in (b"\x80", b"\xc0\x80", b"\xc3a", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xff"):
        assert not byte_fallback_grammars.accepts_ids([*b'"', *broken], **job), broken


def test_byte_fallback_tokens_stand_for_their_bytes(byte_fallback_grammars):
    assert set(byte_fallback_grammars.walks(regex="é a\n🦙")) == {"é a\n🦙"}
    assert byte_fallback_grammars.accepts("é a", regex="é a")


def test_every_end_token_finishes_and_only_at_the_end(grammars):
    for end in grammars.end_ids:
        assert grammars.accepts_ids([*grammars.encode("ab"), end], regex="ab")
        assert not grammars.accepts_ids([*grammars.encode("a"), end], regex="ab")


def test_grammars_stay_right_as_the_cache_turns_over(grammars):
    for number in [*range(70), 0, 69]:
        assert grammars.walks(2, choice=[str(number)]) == [str(number)] * 2
    assert grammars.accepts("ab", choice=["ab"])
    assert not grammars.accepts("ab", choice=["a", "b"])


@pytest.mark.parametrize(("start", "end"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_the_answer_binds_only_after_reasoning(grammars, start, end):
    opened = {"regex": r"\d+", "reasoning_end": end}
    assert grammars.accepts(f"any {{ text </thin <{end}\n\n12", **opened)
    for text in ("12", f"a{end}b", f"a{end}b{end}12", f"a{end}"):
        assert not grammars.accepts(text, **opened)

    optional = opened | {"reasoning_start": start}
    assert grammars.accepts("12", **optional)
    assert grammars.accepts(f"{start}hm{end}12", **optional)
    assert not grammars.accepts(f"hm{end}12", **optional)


def test_walks_leave_reasoning_by_its_special_token(grammars):
    for text in grammars.walks(regex=r"\d", reasoning_end="[/THINK]"):
        assert re.fullmatch(r"\n{0,2}\d", text.split("[/THINK]", 1)[1])


@pytest.mark.parametrize("parallel", [False, True])
def test_json_tool_calls_name_a_tool_and_fit_its_schema(grammars, parallel):
    calls = tools('{"name": "NAME", "arguments": ', "}")
    walks = grammars.walk_ids(40, tools=calls, before="[CALLS][", separator=", ", after="]", parallel=parallel)
    assert {ids[0] for ids in walks} == set(grammars.encode("[CALLS]"))
    replies = [json.loads(grammars.tokenizer.decode(ids[1:])) for ids in walks]
    for call in (call for reply in replies for call in reply):
        validator_for(SCHEMAS[call["name"]]).validate(call["arguments"])
    assert {reply[0]["name"] for reply in replies} == set(SCHEMAS)
    assert (max(map(len, replies)) > 1) == parallel


def test_xml_tool_calls_spell_strings_bare(grammars):
    job = {"tools": tools("<function=NAME>\n", "</function>"), "xml": True}

    def accepts(**arguments):
        text = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
        return grammars.accepts(f"<function=weather>\n{text}</function>", **job)

    assert accepts(city='a "b"\n</p>\n', days=3, unit="C")
    assert accepts(city="")
    assert grammars.accepts("<function=now>\n</function>", **job)
    assert not accepts(days=3)
    assert not accepts(city="a", days=0)
    assert not accepts(city="a", unit='"C"')
    assert not accepts(city="a</parameter>b")


def test_calls_may_stand_in_for_the_answer(grammars):
    job = {"regex": "a", "or_calls": {"tools": tools("NAME", "")}}
    assert grammars.accepts("a", **job)
    assert grammars.accepts("now{}", **job)
    assert not grammars.accepts("now{}", regex="a")
