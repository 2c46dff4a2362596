"""What a trainer needs: many samples of each prompt, and log-probabilities that match its own."""

import peft
import pytest
import tiny
import torch
from tiny import Scripted, assert_same

from tutorial_code import (
    Sampling,
    Trace,
    generate,
    generate_continuous,
    logprob_tensor,
    prefill,
    stream,
    stream_continuous,
    to_tensors,
)

PROMPTS = [tiny.random_ids(21), tiny.random_ids(5, 1), tiny.random_ids(33, 2)]
both_loops = pytest.mark.parametrize("loop", [generate, generate_continuous])


@both_loops
@pytest.mark.parametrize("seed", [7, None])
def test_the_samples_differ_and_the_first_is_what_one_sample_gives(tiny_model, loop, seed):
    def run(n):
        torch.manual_seed(0)
        options = {"sampling": Sampling(seed=seed), "max_new_tokens": [9, 8, 7], "ignore_eos": True}
        return loop(tiny_model(), PROMPTS, n=n, **options)

    rows = run(4)
    assert [row.prompt_ids for row in rows] == [ids for ids in PROMPTS for _ in range(4)]
    assert [len(row.token_ids) for row in rows] == [9] * 4 + [8] * 4 + [7] * 4
    assert len({tuple(row.token_ids[:7]) for row in rows}) == 12
    assert_same(rows[::4], run(1))
    assert_same(rows[1::4], run(2)[1::2])


@both_loops
def test_each_prompt_is_computed_once(tiny_model, loop):
    loop(tiny_model(), PROMPTS, n=5, max_new_tokens=3, trace=(trace := Trace()))
    once = sum(map(len, PROMPTS))
    assert (trace.prefill_tokens, trace.tokens_shared) == (once, 4 * once)


def test_the_model_sees_one_row_for_each_prompt():
    generate(model := Scripted([5]), [[3] * 10, [4] * 10], n=8, max_new_tokens=2)
    assert model.calls == [(2, 10), (16, 1)]


@pytest.mark.parametrize("loop", [stream, stream_continuous])
def test_an_events_row_is_its_place_in_the_flat_list(tiny_model, loop):
    options = {"n": 2, "sampling": Sampling(seed=0), "max_new_tokens": [3, 0, 2]}
    events = list(loop(tiny_model(), PROMPTS, **options))
    for place, row in enumerate(generate(tiny_model(), PROMPTS, **options)):
        mine = [event for event in events if event.row == place]
        assert [event.token_id for event in mine] == (row.token_ids or [None])


def test_samples_of_one_prompt_may_fall_in_different_batches(tiny_model):
    model, options = tiny_model(), {"n": 400, "sampling": Sampling(seed=1), "max_new_tokens": 2}
    rows = generate(model, [[5]] * 3, prefix=prefill(model, PROMPTS), **options)
    assert_same(rows, generate(model, [[*ids, 5] for ids in PROMPTS], shrink=False, **options))


def test_a_bad_n_is_refused(tiny_model):
    for n, error in ((0, ValueError), ([2], TypeError), (True, TypeError), (10**12, MemoryError)):
        with pytest.raises(error, match=r"^n\b"):
            stream(tiny_model(), [5], n=n)


def test_logprob_tensor_lines_up_with_the_ids(tiny_model):
    sampling = Sampling(temperature=0.5, seed=0)
    rows = generate(tiny_model(), PROMPTS, sampling=sampling, max_new_tokens=[2, 5, 0])
    for sampled, name in ((False, "logprobs"), (True, "sampled_logprobs")):
        expected = torch.zeros_like(to_tensors(rows, 0)[0], dtype=torch.float32)
        for place, row in enumerate(rows):
            expected[place, 33 : 33 + len(row.token_ids)] = torch.tensor(getattr(row, name))
        assert torch.equal(logprob_tensor(rows, sampled=sampled), expected)
    assert logprob_tensor([]).shape == to_tensors([], 0)[0].shape


@both_loops
def test_a_trainer_recomputes_the_sampled_logprobs_of_a_live_lora_model(loop):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny.hf_model(), config).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    sampling, seen = Sampling(temperature=0.7, seed=0), []
    for _ in range(3):
        options = {"sampling": sampling, "max_new_tokens": 8, "stop_ids": range(3, 9)}
        rows = loop(model, PROMPTS, n=4, trace=(trace := Trace()), **options)
        assert trace.prefill_tokens <= sum(map(len, PROMPTS))
        ids, mask, is_new = (each.to(tiny.DEVICE) for each in to_tensors(rows, pad_id=0))
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        logits = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits[:, :-1]
        table = (logits / sampling.temperature).log_softmax(-1)
        trainers = table.gather(-1, ids[:, 1:, None])[..., 0] * is_new[:, 1:]
        ours = logprob_tensor(rows, sampled=True)[:, 1:]
        torch.testing.assert_close(ours, trainers.detach().cpu(), atol=1e-4, rtol=0)
        assert (logprob_tensor(rows)[:, 1:] - ours).abs().max() > 0.1
        seen.append(float(ours.sum()))
        trainers.sum().backward()
        optimiser.step()
    assert len(set(seen)) == 3
