import pytest
import tiny
import torch
from tiny import Scripted, assert_same

from tutorial_code import generate, prefill, reference_attention, score, stream

A, B = "My dog", "The old lighthouse at the end of the pier was"


@pytest.fixture
def after(gpt2):
    model, tokenizer = gpt2

    def run(prefix, suffixes, new=3, **options):
        if isinstance(prefix, str | list):
            prefix = prefill(model, prefix, tokenizer=tokenizer)
        options |= {"prefix": prefix, "tokenizer": tokenizer, "max_new_tokens": new}
        return generate(model, suffixes, **options)

    return run


def test_a_padded_prefill_continued(after):
    """The padding bug: counting the pads as positions sends the short row somewhere else."""
    assert after([A, B], [" very", " very"])[0].text == " much loves me"
    assert_same(after([A, B], " very"), after([A, B], [" very", " very"]))


def test_pads_in_the_middle(after):
    suffixes = [" likes to run in the", " very"]
    alone = [after(None, p + s, use_cache=False)[0] for p, s in zip([A, B], suffixes, strict=True)]
    assert_same(after([A, B], suffixes), alone)


def test_a_prefix_used_twice(after, gpt2):
    prefix = prefill(gpt2[0], "The capital of", tokenizer=gpt2[1])
    for suffix in (" France is", " Spain is"):
        assert_same(after(prefix, suffix), after(None, "The capital of" + suffix, use_cache=False))


def test_nothing_after_the_prefix(after):
    assert after("The capital of France is", "", 6)[0].text == " the capital of the French Republic"


@pytest.mark.filterwarnings("error:.*span the join")
@pytest.mark.parametrize("pieces", [["Hello ", "world"], ["x t", "he"], ["x t", "h", "", "e"]])
def test_text_after_text_gets_the_whole_texts_tokens(after, gpt2, pieces):
    (model, tokenizer), prefix = gpt2, None
    for piece in pieces[:-1]:
        prefix = prefill(model, piece, tokenizer=tokenizer, prefix=prefix)
    assert_same(after(prefix, pieces[-1]), after(None, "".join(pieces)))
    [got] = score(model, "", pieces[-1], tokenizer=tokenizer, prefix=prefix)
    [expected] = score(model, "".join(pieces[:-1]), pieces[-1], tokenizer=tokenizer)
    assert got.token_ids == expected.token_ids
    assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_prefix_of_ids_keeps_them(after, gpt2):
    with pytest.warns(UserWarning, match="span the join"):
        (row,) = after(gpt2[1].encode("Hello "), "world")
    assert row.prompt_ids == gpt2[1].encode("Hello ") + gpt2[1].encode("world")


def test_a_suffix_gets_no_bos():
    class AddsBos:
        def encode(self, text, add_special_tokens, **_):
            return [tiny.BOS] * add_special_tokens + [5] * len(text)

    model, options = Scripted([5]), {"tokenizer": AddsBos()}
    prefix = prefill(model, ["a", ""], **options)
    assert prefill(model, ["a", ""], prefix=prefix, **options).prompt_ids == [[1, 5, 5], [1]]


def test_the_prefix_is_not_computed_again():
    model = Scripted([5])
    generate(model, [[3], [3, 3]], prefix=prefill(model, [4] * 9), max_new_tokens=1)
    assert model.calls == [(1, 9), (2, 1), (2, 1), (2, 2)]  # two kept tokens are tested


def test_select_and_extend_change_nothing(tiny_model):
    model = tiny_model("mistral")
    prefix = prefill(model, [[5, 6, 7], [8]])
    before, logits = generate(model, [[4], [4]], prefix=prefix), prefix.logits.clone()
    longer = prefill(model, [[9], [], [10, 11]], prefix=prefix.select([1, 0, 0]))
    events = stream(model, [[], [4]], prefix=prefix)
    next(events)
    events.close()
    assert longer.prompt_ids == [[8, 9], [5, 6, 7], [5, 6, 7, 10, 11]]
    expected = prefill(model, longer.prompt_ids).logits
    torch.testing.assert_close(longer.logits, expected, atol=1e-4, rtol=0)
    assert torch.equal(prefix.select([1, 0]).logits, logits.flip(0))
    assert generate(model, [[4], [4]], prefix=prefix) == before  # to the last bit
    assert prefix.prompt_ids == [[5, 6, 7], [8]]


def test_a_prefix_belongs_to_its_model_and_weights():
    model = tiny.hf_model()
    prefix = prefill(model, [[5], [6]])
    assert len(generate(model, [[7], [8]], prefix=prefix, max_new_tokens=1)) == 2
    with pytest.raises(ValueError, match="2 rows, but there are 3"):
        generate(model, [[7]] * 3, prefix=prefix)
    with pytest.raises(ValueError, match="another model"):
        generate(tiny.hf_model(), [[7], [8]], prefix=prefix)
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    with pytest.raises(ValueError, match="weights changed"):
        generate(model, [[7], [8]], prefix=prefix)


def test_the_context_counts_the_prefix(tiny_model):
    prefix = prefill(tiny_model(), [5] * 90)
    for call in (prefill, generate, lambda *args, prefix: score(*args, [5], prefix=prefix)):
        with pytest.raises(ValueError, match=r"97 prompt tokens .* 96"):
            call(tiny_model(), [5] * 7, prefix=prefix)


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize("family", ["mistral", "gpt2", "bloom"])
@pytest.mark.parametrize("shared", [True, False])
def test_score_against_a_plain_forward_pass(tiny_model, family, shared):
    lengths = [1, 0, 70, 3, 66, 2, 5, 9]  # eight rows, so the long ones take two slices
    targets = [tiny.random_ids(length, seed) for seed, length in enumerate(lengths)]
    prompts = [[5, 6]] * 8 if shared else [tiny.random_ids(n, 9) for n in range(1, 9)]
    scores = score(tiny_model(family), prompts[0] if shared else prompts, targets)
    reference = tiny.hf_model(family).requires_grad_(False)
    for prompt, target, result in zip(prompts, targets, scores, strict=True):
        table = reference(tiny.tensor([prompt + target])).logits[0].log_softmax(-1)
        expected = [float(table[len(prompt) - 1 + n, token]) for n, token in enumerate(target)]
        assert result.logprobs == pytest.approx(expected, abs=1e-3)


def test_multiple_choice_after_a_prefix(gpt2):
    model, tokenizer = gpt2
    prefix = prefill(model, "One, two,", tokenizer=tokenizer)
    choices = [" four, five", " four, nine", " cat"]
    scores = score(model, " three,", choices, tokenizer=tokenizer, prefix=prefix)
    assert [s.is_greedy for s in scores] == [True, False, False]
    (row,) = generate(model, "One, two, three,", tokenizer=tokenizer, max_new_tokens=3)
    assert scores[0].logprobs == pytest.approx(row.logprobs, abs=1e-3)
    with pytest.raises(ValueError, match="2 prompts for 3"):
        score(model, ["a", "b"], choices, tokenizer=tokenizer)


def test_a_prefix_belongs_to_its_attention_function(tiny_model, monkeypatch):
    prefix = prefill(tiny_model(), [5])
    monkeypatch.setattr(tiny_model(), "attention", reference_attention)
    with pytest.raises(ValueError, match="attention or weights changed"):
        generate(tiny_model(), [7], prefix=prefix)


def test_a_prefix_made_outside_autocast_is_refused_inside_it():
    prefix = prefill(model := tiny.hf_model(), [5, 6])
    with torch.autocast(model.device.type), pytest.raises(ValueError, match="autocast"):
        generate(model, [7], prefix=prefix)


def test_score_takes_padded_prompts_with_their_mask(tiny_model):
    ids, mask = torch.tensor([[5, 6, 7], [8, 0, 0]]), torch.tensor([[1, 1, 1], [1, 0, 0]])
    padded = score(tiny_model(), ids, [[9], [10, 11]], attention_mask=mask)
    assert padded == score(tiny_model(), [[5, 6, 7], [8]], [[9], [10, 11]])
