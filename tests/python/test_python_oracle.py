"""The package gives transformers' tokens, log-probabilities and logits, on each device."""

import numpy as np
import pytest
import torch
import transformers

from tessera import LLM, RequestError, SamplingParams

torch.set_num_threads(1)
VOCABULARY = 96
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def oracle():
    torch.manual_seed(7)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, initializer_range=0.2, num_hidden_layers=2, max_position_embeddings=128, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def model(oracle, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    oracle.save_pretrained(folder)
    with LLM(folder, device=device, dtype=torch.float32 if device == "cpu" else "float16", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def tolerance(device):
    return 2e-4 if device == "cpu" else 0.05


@pytest.fixture(scope="module")
def prompts():
    return torch.randint(3, VOCABULARY, (3, 40), generator=torch.Generator().manual_seed(1))


def logits_along(oracle, result):
    """Those that follow each token of the prompt and the answer, but the last."""
    return oracle(torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])).logits[0]


def test_a_tensor_of_prompts_gives_greedy_tokens_and_their_logits(model, oracle, prompts, device, tolerance):
    options = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, generation_logits=True, context_logits=True)
    results = model.generate(prompts.to(device), options)
    assert [result.prompt_token_ids for result in results] == prompts.tolist()
    for result in results:
        expected, output = logits_along(oracle, result), result.outputs[0]
        torch.testing.assert_close(torch.from_dlpack(result.prompt_logits), expected[:40], atol=tolerance, rtol=0)
        torch.testing.assert_close(torch.from_dlpack(output.logits), expected[39:], atol=tolerance, rtol=0)
        assert output.token_ids == output.logits.argmax(-1).tolist()


def test_log_probabilities_are_listed_by_token_id(model, oracle, prompts, tolerance):
    [result] = model.generate(prompts[0], seed=3, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=1)
    output = result.outputs[0]
    expected = logits_along(oracle, result).log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    listed = zip(result.prompt_logprobs[1:] + output.logprobs, [1] * 39 + [3] * 6, strict=True)
    for row, token, (entries, count) in zip(
        expected, result.prompt_token_ids[1:] + output.token_ids, listed, strict=True
    ):
        assert next(iter(entries)) == token
        assert [entry.logprob for entry in entries.values()] == pytest.approx(row[list(entries)], abs=tolerance)
        ranked = sorted((entry.rank, entry.logprob) for entry in entries.values() if entry.rank is not None)
        assert [rank for rank, _ in ranked] == list(range(1, count + 1))
        assert [logprob for _, logprob in ranked] == pytest.approx(row.topk(count).values, abs=tolerance)
    own = [entries[token].logprob for entries, token in zip(output.logprobs, output.token_ids, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(own))


def test_beams_are_those_of_transformers(model, oracle, prompts, device):
    if device != "cpu":
        pytest.skip("in fp16 a close race may go either way")
    search = {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0}
    expected = oracle.generate(prompts[:1], output_scores=True, return_dict_in_generate=True, **search)
    [result] = model.generate(prompts[0], beam_width=4, n=2, max_tokens=6, ignore_eos=True)
    assert [output.token_ids for output in result.outputs] == expected.sequences[:, 40:].tolist()
    assert [output.beam_score for output in result.outputs] == pytest.approx(expected.sequences_scores, abs=2e-4)


def test_a_strided_tensor_biases_the_logits(model, prompts, device):
    bias = torch.zeros(VOCABULARY, 2, dtype=torch.float64, device=device)
    bias[17, 1] = 90
    [result] = model.generate(prompts[0], temperature=0, max_tokens=3, embedding_bias=bias[:, 1])
    assert result.outputs[0].token_ids == [17, 17, 17]


def test_an_answers_own_logits_serve_as_draft_logits(model, prompts):
    options = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    first = model.generate(prompts[1], options, generation_logits=True)[0].outputs[0]
    before = model.statistics()["num_accepted_draft_tokens"]
    drafts = SamplingParams(draft_token_ids=np.array(first.token_ids[:3]), draft_logits=first.logits[:3])
    assert model.generate(prompts[1], options | drafts)[0].outputs[0].token_ids[:3] == first.token_ids[:3]
    assert model.statistics()["num_accepted_draft_tokens"] == before + 3


@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(96, dtype=torch.bfloat16), lambda: torch.zeros(96).requires_grad_()]
)
def test_a_tensor_that_dlpack_cannot_deliver_is_refused_by_name(model, make):
    with pytest.raises(RequestError, match="embedding_bias cannot be read"):
        model.generate([5, 6], embedding_bias=make())


@pytest.mark.hub
def test_a_published_model_chats_as_in_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": "Où est Paris ? 🦙"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt = inputs["input_ids"][0].tolist()
    expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=8)[0, len(prompt) :].tolist()
    with LLM(SMOL, device="cpu", dtype="fp32", max_model_len=128, threads=1) as llm:
        [result] = llm.chat(messages, temperature=0, max_tokens=8)
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (prompt, expected)
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
