from collections import Counter

import pytest
import tiny
import torch
from tiny import EOS, Scripted, assert_same

from tutorial_code import Sampling, Trace, generate, generate_speculative
from tutorial_code.engine import sampler
from tutorial_code.engine.drafts import lookup_draft
from tutorial_code.sampling import draw

SAMPLING = Sampling(top_p=0.85, repetition_penalty=1.5, frequency_penalty=0.6, seed=0)
PROMPT, DRAWS = [0, 1, 2, 3, 0, 1, 2], 2500


def test_lookup_follows_the_longest_match():
    assert lookup_draft([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2, 3], 2) == [4, 5]
    assert lookup_draft([1, 2, 1, 2, 1, 2], 4) == [1, 2, 1, 2]
    assert lookup_draft([1, 2, 3, 1], 8) == lookup_draft([1], 8) == lookup_draft([1] * 9, 0) == []


def test_each_row_accepts_its_own_number():
    model, trace = Scripted([5, 6, 7, 8]), Trace()
    prompts = [[8, 5, 6, 7] * 3, [9, 10]]
    rows = generate_speculative(model, prompts, max_new_tokens=6, trace=trace)
    assert_same(rows, generate(model, prompts, max_new_tokens=6))
    assert trace.step_rows == [[0, 1]] + [[1]] * 5
    assert (trace.tokens_drafted, trace.acceptance_rate, trace.tokens_computed) == (5, 1, 12)


def test_a_perfect_draft_model_is_always_accepted(tiny_model):
    model, trace = tiny_model("mistral"), Trace()
    options = {"max_new_tokens": 20, "ignore_eos": True, "sampling": [None, SAMPLING]}
    generate_speculative(model, [[5], [6, 7]], draft=model, lookahead=4, trace=trace, **options)
    assert (trace.steps, trace.acceptance_rate) == (4, 1)


def test_a_draft_model_recovers_from_a_rejection(tiny_model):
    """Its cache must be rewound too, or every later guess rests on the rejected one."""
    model, trace = tiny_model(), Trace()

    def overrule_once(ids, logits):
        return -logits if ids.shape[1] == 2 else logits

    options = {"max_new_tokens": 17, "ignore_eos": True, "logits_processors": [overrule_once]}
    generate_speculative(model, [5], draft=model, lookahead=4, trace=trace, **options)
    assert (trace.steps, trace.tokens_accepted, trace.tokens_drafted) == (4, 13, 16)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "abcd"),
        ({"stop": "bc"}, "a"),
        ({"stop_ids": [5]}, "ab"),
        ({"max_new_tokens": 3}, "abc"),
    ],
)
def test_an_ending_inside_an_accepted_run(letters, options, text):
    model, trace = Scripted([3, 4, 5, 6, EOS, 7]), Trace()
    rows = generate_speculative(model, [9], draft=model, tokenizer=letters, trace=trace, **options)
    assert (rows[0].text, trace.steps) == (text, 1)
    assert_same(rows, generate(model, [9], tokenizer=letters, **options))


def test_an_unsuitable_draft_is_refused(tiny_model):
    with pytest.raises(ValueError, match=r"vocabulary of 70 .* 61"):
        generate_speculative(tiny_model(), [3], draft=Scripted([5], vocab_size=70))
    with pytest.raises(ValueError, match="for the draft model"):
        generate_speculative(Scripted([5]), [3] * 90, draft=tiny_model())
    with pytest.raises(ValueError, match="lookahead"):
        generate_speculative(tiny_model(), [3], lookahead=0)


def four_token_model(seed):
    model = tiny.hf_model(seed=seed, vocab_size=4).requires_grad_(False)
    model.lm_head.weight.mul_(0.4)
    return model


def worst_deviation(draft):
    """The largest error in the frequency of any three-token output, in standard errors."""
    model, exact = four_token_model(0), {(): 1.0}
    for _ in range(3):
        longer = {}
        for output, chance in exact.items():
            logits = model(tiny.tensor([[*PROMPT, *output]])).logits[0, -1]
            for token, p in enumerate(SAMPLING.probabilities(logits, PROMPT, output).tolist()):
                longer[*output, token] = chance * p
        exact = longer
    options = {"sampling": SAMPLING, "max_new_tokens": 3, "ignore_eos": True, "trace": Trace()}
    rows = generate_speculative(model, [PROMPT] * DRAWS, draft=draft, **options)
    assert options["trace"].acceptance_rate > 0.02
    counts = Counter(tuple(row.token_ids) for row in rows)
    return max(
        abs(counts[text] - DRAWS * p) / (DRAWS * p + 1e-9) ** 0.5 for text, p in exact.items()
    )


@pytest.mark.extra
@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_sampled_output_has_the_targets_distribution(drafter):
    assert worst_deviation(four_token_model(1) if drafter == "model" else None) < 4


@pytest.mark.extra
def test_the_frequency_test_fails_for_a_wrong_rule(monkeypatch):
    def resample_from_the_target(target, draft, token, key):
        if torch.rand((), generator=generator) * draft[token] < target[token]:
            return token
        return draw(torch.arange(len(target), device=target.device), target, key)

    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(sampler, "accept_or_resample", resample_from_the_target)
    assert worst_deviation(four_token_model(1)) > 4


def test_the_resampling_is_independent_of_the_drafts_own_draw():
    class Fixed(Scripted):
        def forward(self, ids, positions, cache=None, keep=1):
            super().forward(ids, positions, cache, keep)
            return self.probs.log().expand(len(ids), keep, -1)

    model, draft = Fixed([0], 3, ()), Fixed([0], 3, ())
    model.probs, draft.probs = torch.tensor([[0, 0.7, 0.3], [0.55, 0.45, 0]])
    options = {"draft": draft, "sampling": Sampling(seed=0), "max_new_tokens": 2}
    rows = generate_speculative(model, [[0]] * DRAWS, **options)
    assert sum(row.token_ids[0] == 2 for row in rows) / DRAWS == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(("size", "draft_size"), [(512, 384), (384, 512)])
@pytest.mark.parametrize("sampling", [None, Sampling(repetition_penalty=1.2, seed=0)])
def test_vocabularies_that_are_padded_differently(size, draft_size, sampling):
    model, draft = tiny.hf_model(vocab_size=size), tiny.hf_model(vocab_size=draft_size)
    options = {"max_new_tokens": 30, "ignore_eos": True, "sampling": sampling}
    prompts, options["top_logprobs"] = [[4, size - 1], [6]], 2
    rows = generate_speculative(model, prompts, draft=draft, lookahead=2, **options)
    assert all(len(row.token_ids) == 30 and max(row.token_ids) < size for row in rows)
    if sampling is None:
        best_two = [list(best.values()) for row in rows for best in row.top_logprobs]
        assert min(a - b for a, b in best_two) > 1e-4, "rounding would decide: take other prompts"
        assert_same(rows, generate(model, prompts, **options))
