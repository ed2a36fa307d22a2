"""Greedy decoding with each bias, penalty and ban, all in one batch, against transformers."""

import pytest
import torch
import transformers

NEW_TOKENS = 16


class OpenAiPenalties(transformers.LogitsProcessor):
    def __init__(self, prompt, presence, frequency):
        self.start, self.presence, self.frequency = len(prompt), presence, frequency

    def __call__(self, ids, scores):
        counts = torch.bincount(ids[0, self.start :], minlength=scores.shape[1])
        return scores - self.presence * (counts > 0) - self.frequency * counts


def cases_for(subject, prompt):
    """Pairs of a request's fields and the same for `generate`, aimed at the tokens of the plain answer."""
    plain = subject.generate(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=5).sequences[0, len(prompt) :].tolist()
    biases = {plain[0]: -3.0, plain[2]: 1.5, prompt[-1]: 4.0}
    dense = [biases.get(token, 0) for token in range(subject.model.config.vocab_size)]
    sequence_bias = {"sequence_bias": [[[token], bias] for token, bias in biases.items()]}
    sparse = {"logit_bias": {str(token): bias for token, bias in biases.items()}}
    stops = {"stop_token_ids": plain[1:3]}, {"eos_token_id": subject.end_ids + plain[1:3]}

    def same(**options):
        return options, options

    def banning(*words):
        return {"bad_words_token_ids": list(words)}, {"bad_words_ids": list(words)}

    def penalising(presence, frequency):
        processor = OpenAiPenalties(prompt, presence, frequency)
        return {"presence_penalty": presence, "frequency_penalty": frequency}, {"logits_processor": [processor]}

    def together(*pairs):
        return tuple(
            {key: value for part in parts for key, value in part.items()} for parts in zip(*pairs, strict=True)
        )

    return {
        "plain": same(),
        "repetition": same(repetition_penalty=1.8),
        "reward": same(repetition_penalty=0.6),
        **{f"{size}-grams": same(no_repeat_ngram_size=size) for size in (1, 2, 3)},
        "bad token": banning(plain[:1]),
        "bad words": banning(plain[1:3], plain[2:5]),
        "bad word from the prompt on": banning([prompt[-1], plain[0]]),
        "logit bias": (sparse, sequence_bias),
        "embedding bias": ({"embedding_bias": dense}, sequence_bias),
        "stop tokens": stops,
        "min tokens": together(stops, ({"min_tokens": 6}, {"min_new_tokens": 6})),
        "presence": penalising(-2, 0),
        "frequency": penalising(0.5, -1.5),
        "all": together(
            (sparse, sequence_bias),
            same(repetition_penalty=1.3, no_repeat_ngram_size=2),
            penalising(-1, 0.3),
            banning(plain[1:3]),
        ),
    }


def test_each_edit_gives_the_tokens_and_scores_of_transformers(subject, subtests):
    cases = [(name, prompt, *pair) for prompt in subject.prompts for name, pair in cases_for(subject, prompt).items()]
    requests = [{"prompt": prompt, "max_tokens": NEW_TOKENS, "logprobs": 0} | ours for _, prompt, ours, _ in cases]
    answers = {}
    for (name, prompt, _, theirs), [choice] in zip(cases, subject.batch(requests), strict=True):
        with subtests.test(name, prompt=prompt[:4]):
            subject.check_greedy(choice, subject.generate(prompt, max_new_tokens=NEW_TOKENS, **theirs))
            assert choice["cumulative_logprob"] == pytest.approx(sum(choice["logprobs"]["token_logprobs"]))
        answers.setdefault(name, []).append(choice["token_ids"])
    # Long n-grams need not recur in so short an answer. Every other case must have had something to do.
    assert {name for name, tokens in answers.items() if tokens == answers["plain"]} <= {"plain", "2-grams", "3-grams"}
