"""How a step is shared out over forward passes. Work is counted here; the benchmarks time it."""

import pytest
import tiny
import torch
from tiny import Scripted, assert_same

from tutorial_code import (
    generate,
    generate_continuous,
    generate_speculative,
    hf_generate,
    prefill,
    score,
)
from tutorial_code.engine.batch import Seq
from tutorial_code.engine.runner import ModelRunner, group_by_cost, uncomputed
from tutorial_code.padding import pad_left

LOOPS = [generate, generate_continuous, generate_speculative]


class Counting(Scripted):
    """Counts the tokens that it is given and the keys that it is handed back, pads included."""

    tokens = keys = 0

    def forward(self, ids, positions, cache=None, keep=1):
        self.tokens += ids.numel()
        self.keys += len(ids) * (int(positions.max()) + 1)
        return super().forward(ids, positions, cache, keep)


def test_rows_are_set_apart_only_where_that_saves_more_than_a_call():
    assert group_by_cost([3, 3.3, 3.1], float) == [[3, 3.3, 3.1]]
    assert group_by_cost([3, 3.6], float) == [[3, 3.6]]
    assert group_by_cost([3, 3.6, 3], float) == [[3, 3], [3.6]]
    assert group_by_cost([50, 1, 9, 1, 9.2], float) == [[1, 1], [9, 9.2], [50]]


def test_chunks_run_every_token_once_and_end_together():
    model, passes = Scripted([5, 6, 7]), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].tolist()))
    work = [uncomputed(Seq(ids), 2) for ids in ([1, 2, 3, 4, 5], [6, 7])]
    logits = ModelRunner(model, prefill_chunk=2).feed(work)
    assert passes == [[[1, 2]], [[3, 4], [0, 6]], [[5], [7]]]
    assert [own.argmax(-1).tolist() for own in logits] == [[5, 6], [5, 6]]


@pytest.mark.parametrize("new_tokens", [1, 64])
@pytest.mark.parametrize("loop", [*LOOPS, prefill, score])
def test_short_rows_do_not_pay_for_a_long_one(loop, new_tokens):
    def work(*batches):
        model = Counting([5, 6, 7])
        for prompts in batches:
            if loop is score:
                score(model, prompts, [[5] * new_tokens] * len(prompts))
            elif loop is prefill:
                prefill(model, prompts)
            else:
                loop(model, prompts, max_new_tokens=new_tokens)
        return model.tokens, model.keys, len(model.calls)

    long, short = [tiny.random_ids(2000)], [tiny.random_ids(10, seed) for seed in range(1, 64)]
    for together, apart in zip(work(short[:5] + long + short[5:]), work(long, short), strict=True):
        assert together <= 2 * apart


def test_rows_of_like_length_share_every_call():
    generate(model := Scripted([5]), [[3] * 10, [3] * 14, [3] * 12], max_new_tokens=2)
    assert model.calls == [(3, 14), (3, 1)]


def test_without_shrinking_every_pass_has_every_row():
    prompts = [[3] * 10] * 7 + [[3] * 2000]
    generate(model := Scripted([5]), prompts, max_new_tokens=2, prefill_chunk=2000, shrink=False)
    assert model.calls == [(8, 2000), (8, 1)]


def test_the_parts_logits_are_put_together_exactly(tiny_model):
    class ReusesItsOutput(Scripted):
        output = torch.zeros(4, 1, tiny.VOCAB)

        def forward(self, ids, positions, cache=None, keep=1):
            return self.output[: len(ids)].copy_(inner(ids, positions, cache, keep))

    inner, prompts = tiny_model(pack=False), [tiny.random_ids(3), tiny.random_ids(70, 1)]
    expected = torch.cat([prefill(inner, ids).logits for ids in prompts])
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(prefill(ReusesItsOutput([0]), prompts).logits, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_prompts_that_are_read_apart_can_still_be_continued_together():
    generate(model := Scripted([5]), [[3] * 200, [3] * 4, [3] * 5], max_new_tokens=2)
    assert model.calls == [(2, 5), (1, 200), (3, 1)]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_results_are_the_same_when_rows_are_in_different_groups(family, monkeypatch):
    monkeypatch.setattr(ModelRunner, "_keys_worth_a_pass", 4096)  # the CPU's; a GPU would not split
    model = tiny.hf_model(family, max_position_embeddings=1600)
    lengths = [3, 1500, 40, 5, 1480, 2, 9, 90, 7, 6]
    prompts = [tiny.random_ids(length, length) for length in lengths]
    options = {"max_new_tokens": 8, "stop_ids": list(range(3, 61, 9))}
    alone = [generate(model, ids, **options)[0] for ids in prompts]
    assert len({len(row.token_ids) for row in alone}) > 2

    for loop in LOOPS:
        assert_same(loop(model, prompts, **options), alone)
    assert_same(generate(model, prompts, shrink=False, **options), alone)
    assert_same(generate_speculative(model, prompts, draft=model, **options), alone)
    prefix = prefill(model, [ids[:-1] for ids in prompts]).select(range(9, -1, -1))
    suffixes = [ids[-1:] for ids in prompts[::-1]]
    assert_same(generate(model, suffixes, prefix=prefix, **options), alone[::-1])
    scores = score(model, prompts, [row.token_ids for row in alone])
    for result, row in zip(scores, alone, strict=True):
        assert result.logprobs == pytest.approx(row.logprobs, abs=1e-3)
    ids, mask = (each.to(tiny.DEVICE) for each in pad_left(prompts))
    output = hf_generate(model, ids, attention_mask=mask.long(), **options)[:, ids.shape[1] :]
    for new, row in zip(output.tolist(), alone, strict=True):
        assert new[: len(row.token_ids)] == row.token_ids


def test_a_row_is_never_read_before_the_one_whose_pages_it_shares(tiny_model):
    opening = tiny.random_ids(12)
    prompts = [opening + tiny.random_ids(3, seed) for seed in range(1, 6)]
    rows = generate_continuous(tiny_model(), prompts, max_new_tokens=3, page_size=4)
    assert_same(rows, generate(tiny_model(), prompts, max_new_tokens=3))


class WithoutPads:
    """Takes each step whole, and runs its rows one by one through an ordinary model."""

    vocab_size, context_length, bos_id, eos_ids = tiny.VOCAB, tiny.CONTEXT, tiny.BOS, [tiny.EOS]

    def __init__(self, model):
        self.model, self.steps = model, []

    def __call__(self, *args, **kwargs):
        raise AssertionError("a model that takes steps is not given pads")

    def forward_unpadded(self, step):
        self.steps.append([len(ids) for ids in step.tokens])
        logits = torch.zeros(len(step.rows), step.keep, self.vocab_size)
        for place, (row, ids, span) in enumerate(
            zip(step.rows, step.tokens, step.spans, strict=True)
        ):
            if ids:
                positions, keep = tiny.tensor([span]), min(step.keep, len(ids))
                slots = step.cache and step.cache.slots_for([row], positions)
                logits[place, -keep:] = self.model(tiny.tensor([ids]), positions, slots, keep)[0]
        return logits


def test_a_model_may_take_each_step_whole(tiny_model):
    model, options = WithoutPads(tiny_model()), {"max_new_tokens": [2, 6, 3], "prefill_chunk": 50}
    prompts = [tiny.random_ids(70), [5, 6, 7] * 3, [8]]
    expected = generate(tiny_model(), prompts, **options)
    for loop in LOOPS:
        assert_same(loop(model, prompts, **options), expected)
    assert model.steps[:3] == [[50], [20, 9, 1], [1, 1, 1]]
    assert_same(generate(model, prompts, use_cache=False, **options), expected)
