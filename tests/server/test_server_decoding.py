"""Adapters, beams, drafts and grammars, as the server's clients meet them."""

import select

import pytest
from cli_support import write_adapter
from server_support import COMPLETIONS

SHORT = {"prompt": "abc", "max_tokens": 16}


def test_adapters_are_listed_and_chosen_as_models(serve, tmp_path):
    server = serve(f"--adapter=org/poet={write_adapter(tmp_path / 'poet')}")
    client = server.client()
    assert [model.id for model in client.models.list()] == ["org/tiny", "org/poet"]
    assert client.models.retrieve("org/poet").parent == "org/tiny"
    plain, adapted = (client.completions.create(model=name, **SHORT) for name in ["org/tiny", "org/poet"])
    assert (adapted.model, adapted.choices[0].text != plain.choices[0].text) == ("org/poet", True)
    assert server.post("/tokenize", {"prompt": "a", "model": "org/poet"}).status == 200
    assert "'org/poet'" in server.post(COMPLETIONS, SHORT | {"model": "poet"}).error(404)["message"]


def test_streamed_beams_join_to_the_plain_reply(server):
    search = SHORT | {"beam_width": 4, "n": 2}
    pieces = [event["choices"][0] for event in server.post(COMPLETIONS, search | {"stream": True}).events()]
    for choice in server.post(COMPLETIONS, search).json()["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert own[-1]["beam_score"] == pytest.approx(choice["beam_score"])
    server.wait_until_idle()


def test_metrics_count_drafts_and_those_that_were_kept(serve):
    server = serve("--draft-tokens=4")
    [plain] = server.post(COMPLETIONS, SHORT | {"return_token_ids": True}).json()["choices"]
    guess = plain["token_ids"][:3] + [0]
    assert server.post(COMPLETIONS, SHORT | {"draft_token_ids": guess}).json()["choices"][0]["text"] == plain["text"]
    metrics = server.metrics()
    assert 2 <= metrics["accepted_draft_tokens_total"] < metrics["draft_tokens_total"] <= 4


def test_a_very_ambiguous_grammar_does_not_stall_other_streams(serve):
    server = serve()
    # Each token costs more than the one before, until the request has used up its processor time.
    grammar = 'root ::= x "."\nx ::= x x | x x x | [a-z]'
    slow = {"prompt": "abc", "max_tokens": 8000, "structured_outputs": {"grammar": grammar}, "logit_bias": {"13": -100}}
    with server.connect().post(COMPLETIONS, slow) as ambiguous:
        server.wait_for(sequences_running=1)
        # In step with it, so many tokens would outlast it.
        for _ in range(10):
            stream = server.post(COMPLETIONS, {"prompt": "abc", "max_tokens": 200, "stream": True})
            assert len(stream.streamed_text()) == 200
        assert not select.select([ambiguous.socket], [], [], 0)[0]
        assert server.metrics()["generated_tokens_total"] < 1.5 * 10 * 200
    server.wait_until_idle()
