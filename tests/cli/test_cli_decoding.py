"""Decoding controls on their way from a request, a flag or generation_config.json to the engine."""

import json
import re

import pytest
from cli_support import VOCABULARY, json_lines, user, write_adapter

PROMPT = "abc"
A = 64  # the id of "a"


@pytest.fixture
def ask(cli, tiny):
    def responses(*requests, flags=(), model=tiny, status=0):
        lines = json_lines({"prompt": PROMPT, "max_tokens": 24} | request for request in requests)
        return cli.json("batch", model, "-", *flags, stdin=lines, status=status)

    return responses


@pytest.fixture
def texts(ask):
    return lambda *requests, **options: [response["choices"][0]["text"] for response in ask(*requests, **options)]


def ids_of(text):
    return [A + ord(letter) - ord("a") for letter in text]


def listed(ids):
    return ",".join(map(str, ids))


def test_each_flag_does_what_its_field_does(cli, tiny, texts):
    [plain] = texts({})
    first, second = ids_of(plain[:2])
    drawn = {"temperature": 1, "seed": 1, "top_k": 9}
    cases = [
        {"repetition_penalty": 3},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"no_repeat_ngram_size": 1},
        drawn | {"min_p": 0.5},
        drawn | {"top_p_decay": 0.5, "top_p_min": 0.4, "top_p_reset_id": first},
        {"beam_width": 3, "length_penalty": 2, "early_stopping": "never", "beam_diversity": 0.5},
        {"bad_words": [plain[0]]},
        {"bad_words_token_ids": [[first, second]]},
        {"stop_token_sequences": [[first, second]]},
        {"logit_bias": {str(first): -9}},
        {"stop_token_ids": [first], "min_tokens": 3},
    ]

    def flag(name, value):
        if isinstance(value, dict):
            value = "{}={}".format(*value.copy().popitem())
        elif isinstance(value, list):
            value = listed(value[0]) if isinstance(value[0], list) else value[0]
        return f"--{name.replace('_', '-')}={value}"

    for case, text in zip(cases, texts(*cases), strict=True):
        flags = [flag(*field) for field in case.items()]
        assert text != plain, case
        assert cli("run", tiny, PROMPT, "--raw", "--max-tokens=24", *flags).stdout.decode() == text + "\n", case


def test_min_p_and_a_decayed_top_p_narrow_the_draw(texts):
    drawn = {"temperature": 1, "seed": 3, "top_k": 9}
    plain, free, narrow, decayed = texts({}, drawn, drawn | {"min_p": 1}, drawn | {"top_p_decay": 1e-6})
    assert free != narrow == plain
    assert texts({"prompt": PROMPT + free[0], "max_tokens": 23}) == [decayed[1:]]


def test_a_bad_word_is_banned_and_a_stop_sequence_stays_in_the_text(ask, texts):
    [plain] = texts({})
    word = plain[2:5]
    banned, stopped = ask({"bad_words": [word]}, {"stop_token_sequences": [ids_of(word)]})
    assert banned["choices"][0]["text"].startswith(plain[: plain.index(word) + 2])
    assert word not in banned["choices"][0]["text"]
    [choice] = stopped["choices"]
    assert (choice["text"], choice["finish_reason"]) == (plain[: plain.index(word) + 3], "stop")


def test_a_stop_string_cuts_a_hypothesis_and_leaves_its_score(ask):
    search = {"beam_width": 4, "n": 2}
    [whole] = ask(search)
    best = whole["choices"][0]
    cut = ask(search | {"stop": best["text"][3]})[0]["choices"][0]
    assert (cut["text"], cut["beam_score"]) == (best["text"].partition(best["text"][3])[0], best["beam_score"])
    assert best["beam_score"] > whole["choices"][1]["beam_score"]


def test_a_checkpoint_gives_defaults_that_a_request_overrides(texts, editable):
    [plain] = texts({})
    first = ids_of(plain)[0]
    cases = [
        ({"repetition_penalty": 3}, {"repetition_penalty": 3}, {"repetition_penalty": 1}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 0}),
        ({"bad_words_ids": [[first]]}, {"bad_words_token_ids": [[first]]}, {"bad_words_token_ids": []}),
        ({"num_beams": 4, "early_stopping": "never"}, {"beam_width": 4}, {"beam_width": 1}),
        ({"num_beams": 4}, {"beam_width": 4}, {"structured_outputs": {"regex": "[a-z]{99}"}}),
        (
            {"min_new_tokens": 99, "eos_token_id": first},
            {"logit_bias": {str(first): -100}},
            {"min_tokens": 0, "ignore_eos": True},
        ),
    ]
    for (settings, _, undone), text in zip(cases, texts(*(same for _, same, _ in cases)), strict=True):
        (editable / "generation_config.json").write_text(json.dumps({"do_sample": False} | settings))
        assert texts({}, undone, model=editable) == [text, plain], settings
        assert text != plain


def test_a_bad_control_is_refused_by_name_and_harms_no_other(ask, texts):
    cases = [
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"min_tokens": -1},
        {"no_repeat_ngram_size": -1},
        {"top_p_decay": 0},
        {"top_p_min": 2},
        {"top_p_reset_id": VOCABULARY},
        {"embedding_bias": [1, 2]},
        {"embedding_bias": ["1"] * VOCABULARY},
        {"bad_words": [""]},
        {"bad_words": ["a"] * 1025},
        {"bad_words": ["a" * 16385]},
        {"bad_words_token_ids": [1]},
        {"bad_words_token_ids": [[]]},
        {"bad_words_token_ids": [[1, VOCABULARY]]},
        {"stop_token_sequences": [[VOCABULARY]]},
        {"stop_token_sequences": [[1] * 16385]},
        {"beam_width": 0},
        {"beam_width": 9},
        {"beam_width": 2, "n": 3},
        {"beam_width": 2, "draft_token_ids": [1]},
        {"beam_width": 2, "structured_outputs": {"regex": "a+"}},
        {"beam_diversity": -1},
        {"early_stopping": "soon"},
        {"length_penalty": "long"},
        {"draft_token_ids": [VOCABULARY]},
        {"draft_logits": [[0], [0, 0]], "draft_token_ids": [1, 2]},
        {"draft_logits": [[]], "draft_token_ids": [1]},
        {"draft_logits": [[0] * 2 * VOCABULARY], "draft_token_ids": [1, 2]},
        {"beam_width": 8, "prompt": ["a"] * 129},
        {"draft_logits": [[0]], "draft_token_ids": [1]},
        {"draft_acceptance_threshold": 2, "draft_token_ids": [1]},
    ]
    *refusals, last = ask(*cases, {}, flags=["--max-beam-width=8"], status=3)
    for case, response in zip(cases, refusals, strict=True):
        assert next(iter(case)) in response["error"]["message"]
        assert response["error"]["type"] == "invalid_request_error", case
    assert [last["choices"][0]["text"]] == texts({})


def test_a_range_error_blames_its_own_field(ask):
    cases = [{"n": 0}, {"logit_bias": {"1": 101}}, {"stop": ""}, {"bad_words": [""]}, {"n": 3, "beam_width": 2}]
    assert [response["error"]["param"] for response in ask(*cases, status=3)] == [next(iter(case)) for case in cases]


def calling(*tools, **options):
    functions = [{"type": "function", "function": tool} for tool in tools]
    return {"prompt": None, "messages": [user("Hi")], "tools": functions} | options


DAYS = {"type": "object", "properties": {"days": {"enum": [3]}}, "required": ["days"]}
PLAN = {"name": "plan", "parameters": DAYS}


def test_a_strict_tool_leaves_text_alone_and_warns_if_it_cannot_be_enforced(ask):
    unique = {"name": "tag", "strict": True, "parameters": {"properties": {"a": {"uniqueItems": True}}}}
    strict = PLAN | {"strict": True}
    requests = [calling(PLAN), calling(strict), calling(unique), calling(strict, ignore_eos=True)]
    responses = ask(*requests, flags=["--tool-format=hermes"])
    assert len({response["choices"][0]["message"]["content"] for response in responses}) == 1
    assert ["not enforced" in response.get("warning", "") for response in responses] == [False, False, True, True]


@pytest.mark.parametrize(
    ("tool_format", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "plan", "arguments": {"days": 7}}\n</tool_call>'),
        ("qwen3-coder", "<tool_call>\n<function=plan>\n<parameter=days>\n7\n</parameter>\n</function>\n</tool_call>"),
        ("mistral", '[TOOL_CALLS][{"name": "plan", "arguments": {"days": 7}}]'),
    ],
)
def test_only_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_to_call(cli, tiny, ask, tool_format, call):
    # Drafts that are kept whenever they are allowed make the model write this reply.
    [wanted] = cli.json("tokenize", tiny, stdin=json_lines([{"prompt": "I will. " + call}]))
    drafts = {"draft_token_ids": wanted["tokens"], "draft_acceptance_threshold": 0, "temperature": 1, "seed": 1}
    options = drafts | {"max_tokens": 150, "parallel_tool_calls": False}
    other = {"name": "other", "strict": True}
    requests = [calling(PLAN, other, **options), calling(PLAN | {"strict": True}, other, **options)]
    messages = [one["choices"][0]["message"] for one in ask(*requests, flags=[f"--tool-format={tool_format}"])]
    assert [message["content"].strip() for message in messages] == ["I will."] * 2
    assert [json.loads(one["tool_calls"][0]["function"]["arguments"])["days"] for one in messages] == [7, 3]


def acceptance(result):
    return tuple(map(int, re.search(r"Accepted (\d+) of (\d+) draft tokens", result.stderr).groups()))


def test_speculation_changes_no_token_and_reports_its_acceptance(cli, tiny):
    run = ["run", tiny, PROMPT, "--raw", "--max-tokens=200", "--temperature=0.3", "--seed=1", "--top-k=9"]
    plain = cli(*run)
    assert "draft" not in plain.stderr
    right = ids_of(plain.stdout.decode()[:9])
    for flag in ["--draft=ngram", f"--draft={tiny}", f"--draft-token-ids={listed(right)}"]:
        result = cli(*run, flag, "--draft-tokens=3")
        assert result.stdout == plain.stdout, flag
        accepted, checked = acceptance(result)
        assert 0 < accepted <= checked, flag

    wrong = json_lines([{"prompt": PROMPT, "max_tokens": 9, "draft_token_ids": [0, 0, 0]}])
    accepted, checked = acceptance(cli("batch", tiny, "-", stdin=wrong))
    assert accepted == 0 < checked


def test_a_threshold_keeps_drafts_that_the_model_would_not_have_chosen(texts):
    drafts = {"draft_token_ids": ids_of("zzz"), "temperature": 1, "seed": 1, "top_k": 26}
    drafts["logit_bias"] = {str(A + 25): 2}
    by_logits = drafts | {"draft_logits": [[0] * VOCABULARY] * 3}
    exact, *lenient = texts(drafts, *(request | {"draft_acceptance_threshold": 0} for request in [drafts, by_logits]))
    assert [text[:3] for text in lenient] == ["zzz", "zzz"] != [exact[:3]] * 2


def test_an_adapter_is_chosen_by_model_and_a_misspelt_one_is_refused(cli, tiny, tmp_path, ask, texts):
    flags = [f"--adapter=poet={write_adapter(tmp_path / 'poet')}"]
    [plain] = texts({"model": "anything, while there are no adapters"})
    *answers, refusal = ask({}, {"model": str(tiny)}, {"model": "poet"}, {"model": "peot"}, flags=flags, status=3)
    unnamed, named, adapted = (answer["choices"][0]["text"] for answer in answers)
    assert plain == unnamed == named != adapted
    assert (refusal["error"]["code"], "'poet'" in refusal["error"]["message"]) == ("model_not_found", True)
    assert cli("run", tiny, PROMPT, "--raw", "--max-tokens=24", *flags).stdout.decode() == adapted + "\n"
    assert "nowhere" in cli.error("run", tiny, PROMPT, "--adapter=poet=nowhere")


def test_an_attention_window_lets_an_answer_outgrow_the_cache(ask, texts):
    flags = ["--attention-window=32", "--kv-tokens=128", "--max-step-tokens=32", "--page-size=16"]
    [response] = ask({"max_tokens": 250}, flags=flags)
    [plain] = texts({"max_tokens": 250})
    text = response["choices"][0]["text"]
    assert (len(text), text[:30]) == (250, plain[:30])
    assert text != plain


def test_bench_times_penalties_beams_and_drafts(cli, tiny):
    bench = ["bench", tiny, "--batch=2", "--input-len=8", "--output-len=21", "--json"]
    for flags in [["--temperature=1", "--top-k=5", "--repetition-penalty=1.1"], ["--beam-width=4"]]:
        assert cli.json(*bench, *flags)[0]["decode_step_ms"] > 0
    [figures] = cli.json(*bench, "--right-drafts", "--draft-tokens=4")
    assert figures["decode_step_ms"] > 0
    assert figures["accepted_draft_tokens"] == figures["draft_tokens"] >= 2 * 16


@pytest.mark.parametrize("command", ["info", "bench"])
def test_info_and_bench_take_a_chat_template_and_check_it(cli, tiny, command):
    assert cli(command, tiny, "--chat-template", tiny / "chat_template.jinja").stdout
    assert "missing.jinja" in cli.error(command, tiny, "--chat-template=missing.jinja")


def test_info_reports_what_the_flags_add(cli, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "poet")
    flags = [
        "--quantize=w8a16",
        "--kv-dtype=int8",
        "--attention-window=64",
        f"--draft={tiny}",
        f"--adapter=a={adapter}",
    ]
    [plain], [facts] = cli.json("info", tiny, "--json"), cli.json("info", tiny, "--json", *flags)
    assert (plain["quantization"], plain["draft_bytes"], plain["adapter_bytes"]) == ("none", 0, 0)
    assert (facts["quantization"][:5], facts["kv_dtype"], facts["attention_window"]) == ("w8a16", "int8", 64)
    assert (facts["draft"], facts["adapters"]) == (str(tiny), ["a"])
    assert min(facts["draft_bytes"], facts["adapter_bytes"], plain["weight_bytes"] - facts["weight_bytes"]) > 0


def test_an_fp8_cache_without_scales_is_announced(cli, tiny):
    assert "no scales" in cli("run", tiny, PROMPT, "--max-tokens=1", "--kv-dtype=fp8").stderr
