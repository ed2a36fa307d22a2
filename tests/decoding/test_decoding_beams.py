"""Beam search against transformers: every hypothesis, its tokens and its score."""

import itertools

import pytest

NEW_TOKENS = 10


def hypotheses_of(subject, prompt, width, **options):
    ends = subject.end_ids + subject.frequent_ids
    options |= {"num_beams": width, "num_return_sequences": width, "eos_token_id": ends, "output_logits": False}
    found = subject.generate(prompt, max_new_tokens=NEW_TOKENS, **options)
    lengths = (found.beam_indices >= 0).sum(dim=1).tolist()
    rows = found.sequences[:, len(prompt) :].tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)], found.sequences_scores.tolist()


def check_searches(subject, cases):
    """Each case is a prompt, a width, and the options of the request and of `generate`. Returns the best of each."""
    common = {"max_tokens": NEW_TOKENS, "stop_token_ids": subject.frequent_ids}
    requests = [common | {"prompt": prompt, "beam_width": width, "n": width} | ours for prompt, width, ours, _ in cases]
    num_same = 0
    answers = []
    for (prompt, width, ours, theirs), choices in zip(cases, subject.batch(requests), strict=True):
        tokens, scores = hypotheses_of(subject, prompt, width, **theirs)
        answers.append([choice["token_ids"] for choice in choices])
        assert answers[-1] == tokens or not subject.is_exact, (width, ours)
        num_same += answers[-1][0] == tokens[0]
        for choice in choices:
            stopped = choice["token_ids"][-1] in subject.end_ids + subject.frequent_ids
            assert choice["finish_reason"] == ("stop" if stopped else "length")
            if choice["token_ids"] in tokens:
                score = scores[tokens.index(choice["token_ids"])]
                assert choice["beam_score"] == pytest.approx(score, abs=subject.tolerance, rel=subject.tolerance / 4)
    assert num_same >= 0.75 * len(cases)
    return answers


def test_each_width_length_penalty_and_stopping_mode_matches(subject):
    settings = list(itertools.product([2, 4, 8], [0.0, 1.1, 2.0], [True, False, "never"]))
    cases = []
    for index, (width, penalty, stopping) in enumerate(settings):
        options = {"length_penalty": penalty, "early_stopping": stopping}
        cases.append((subject.prompts[index // 3 % 2], width, options, options))
    answers = dict(zip(settings, check_searches(subject, cases), strict=True))
    assert any(answers[width, penalty, True] != answers[width, penalty, "never"] for width, penalty, _ in settings)


def test_penalties_and_bans_enter_the_scores(subject):
    cases = []
    for prompt in subject.prompts:
        [best, _], _ = hypotheses_of(subject, prompt, 2, min_new_tokens=3)
        cases += [
            (prompt, 4, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
            (prompt, 4, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
            (prompt, 4, {"min_tokens": 5}, {"min_new_tokens": 5}),
            (prompt, 2, {"bad_words_token_ids": [best[:2]]}, {"bad_words_ids": [best[:2]]}),
            (prompt, 2, {"logit_bias": {str(best[1]): -2}}, {"sequence_bias": [[best[1:2], -2.0]]}),
        ]
    check_searches(subject, cases)
