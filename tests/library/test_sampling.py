import math
from dataclasses import dataclass

import pytest
import torch
import transformers as hf

from tutorial_code import Sampling, prefill
from tutorial_code.sampling import draw, exponential_noise, keep_top_p, noise_key

SETTINGS = [
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_p": 0.3},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"typical_p": 0.6},
    {"repetition_penalty": 1.7},
    {"top_k": 20, "top_p": 0.8, "temperature": 1.5},
    {"top_p": 0.95, "typical_p": 0.5},
    {"repetition_penalty": 1.3, "temperature": 2.0, "top_k": 40}
    | {"top_p": 0.95, "min_p": 0.02, "typical_p": 0.9},
]
THEIRS = {
    "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}


def kept(logits, **settings):
    return Sampling(**settings).probabilities(torch.as_tensor(logits)).nonzero()[:, 0].tolist()


@pytest.fixture(scope="module", params=["random", "real"])
def logits(request):
    if request.param == "random":
        return 3 * torch.randn(6, 500, generator=torch.Generator().manual_seed(0))
    model, tokenizer = request.getfixturevalue("gpt2")
    return prefill(model, ["My dog", "One, two, three,", "It was"], tokenizer=tokenizer).logits


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_kept_sets_and_probabilities_are_those_of_transformers(logits, settings):
    history, scores = logits.topk(8).indices[:, [0, 3, 3, 7]], logits.clone()
    for name, processor in THEIRS.items():
        if name in settings:
            scores = processor(settings[name])(history, scores)
    ours = Sampling(**settings).probabilities(logits, history[:, :2], history[:, 2:])
    assert torch.equal(ours > 0, scores.softmax(-1) > 0)
    torch.testing.assert_close(ours, scores.softmax(-1), atol=1e-5, rtol=1e-4)


def test_a_penalty_lowers_negative_logits_too_and_counts_an_id_once():
    logits = Sampling(repetition_penalty=2).penalise(torch.tensor([2.0, -2, 1]), [0, 1, 1])
    assert logits.tolist() == [1, -4, 1]


def test_frequency_and_presence_count_the_output_alone():
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=2)
    assert sampling.penalise(torch.zeros(3), [0], [1, 1, 2]).tolist() == [0, -3, -2.5]


def test_greedy_applies_the_penalties():
    greedy = Sampling(temperature=0, repetition_penalty=2)
    assert greedy.probabilities(torch.tensor([3.0, 2.0]), [0]).tolist() == [0, 1]
    assert kept([1.0, 3.0, 3.0], temperature=-1) == [1]


@pytest.mark.parametrize(("p", "count"), [(1e-9, 1), (1e-60, 1), (0.6, 2), (1, 4), (1 - 1e-12, 4)])
def test_top_p_at_its_ends(p, count):
    assert len(kept(torch.tensor([0.5, 0.3, 0.15, 0.05]).log(), top_p=p)) == count


def test_top_p_stops_once_the_mass_is_reached():
    probs = torch.tensor([0.5, 0.25, 0.125, 0.125])
    assert keep_top_p(probs, 0.75).tolist() == [True, True, False, False]
    assert kept(probs.log(), top_p=0.75) == [0, 1]


def test_top_p_over_a_flat_distribution_looks_past_its_first_shortlist():
    assert len(kept(torch.zeros(2**17), top_p=0.5)) == 2**16


def test_boundaries():
    assert kept([2.0, 1, 0], temperature=0.5, top_p=0.7) == [0]  # the temperature comes first
    assert kept([2.0, 1, 0], top_k=10) == [0, 1, 2]
    assert kept([2.0, 1, 1, 0], top_k=2) == [0, 1, 2]
    assert kept(torch.tensor([0.05, 0.6, 0.25, 0.1]).log() - 50, min_p=0.2) == [1, 2]
    assert kept([1.0, 1, 0], min_p=1) == [0, 1]
    assert kept([0, math.inf, 5], top_p=0.9) == [1]


@pytest.mark.parametrize(("dtype", "temperature"), [(torch.float16, 1e-4), (torch.float32, 1e-50)])
def test_a_tiny_temperature_is_greedy(dtype, temperature):
    probs = Sampling(temperature=temperature).probabilities(torch.tensor([10, 12], dtype=dtype))
    assert probs.tolist() == [0, 1]


@pytest.mark.parametrize(("bad", "message"), [(math.nan, "NaN"), (-math.inf, "no token")])
def test_unusable_logits_name_their_row(bad, message):
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        Sampling().probabilities(torch.tensor([[0, 0], [bad, bad]]))


def test_draws_have_the_right_frequencies():
    ids, probs, count = (
        torch.tensor([4, 5, 900, 7, 2]),
        torch.tensor([0.5, 0.3, 0.15, 0.05, 0]),
        8000,
    )
    draws = torch.tensor([draw(ids, probs, noise_key(0, step)) for step in range(count)])
    error = draws.bincount(minlength=5) / count - probs
    assert (error.abs() <= 4 * (probs * (1 - probs) / count).sqrt()).all()


def test_noise_is_exponential_and_unrelated_between_ids_and_keys():
    ids = torch.arange(200_000)
    one, other = (exponential_noise(noise_key(0, step), ids) for step in (0, 1))
    for level in (0.001, 0.1, 1, 5):
        expected = 1 - math.exp(-level)
        assert abs((one < level).float().mean() - expected) < 4 * math.sqrt(expected / len(ids))
    related = torch.stack([one, one.roll(1), other]).corrcoef() - torch.eye(3)
    assert related.abs().max() < 0.01


def test_a_draw_does_not_depend_on_which_losers_were_kept():
    ids, probs = torch.arange(10), torch.full((10,), 0.1)
    for key in range(50):
        winner = draw(ids, probs, key)
        rest = ids[ids != (winner + 1) % 10].flip(0)
        assert rest[draw(rest, probs[:9], key)] == winner


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("top_k", -2, ValueError), ("top_k", 2.5, TypeError), ("top_k", True, TypeError)],
        *[("top_p", 0, ValueError), ("top_p", 1.1, ValueError), ("min_p", -0.1, ValueError)],
        *[("typical_p", 2, ValueError), ("repetition_penalty", 0, ValueError)],
        *[("temperature", math.nan, ValueError), ("temperature", None, TypeError)],
        *[("presence_penalty", "1", TypeError), ("seed", 1.5, TypeError)],
    ],
)
def test_bad_settings_are_named(name, value, error):
    with pytest.raises(error, match=f"{name} .*{value!r}"):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    "off", [{"top_k": 0}, {"top_k": -1}, {"top_p": 1}, {"min_p": 0}, {"logit_bias": {}}], ids=str
)
def test_vllms_ways_to_turn_a_filter_off(off):
    logits = torch.arange(5.0)
    assert torch.equal(Sampling(**off).probabilities(logits), Sampling().probabilities(logits))


def test_a_subclass_may_add_fields():
    @dataclass(frozen=True, kw_only=True)
    class Named(Sampling):
        name: str

    assert Named(name="a", top_k=1).probabilities(torch.arange(2.0)).tolist() == [0, 1]
    with pytest.raises(TypeError, match="top_k"):
        Named(name="a", top_k="1")
