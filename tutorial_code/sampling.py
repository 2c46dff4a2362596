"""From logits to a token (chapter 2). This file needs only torch.

    token_ids, probs = Sampling(top_p=0.9).candidates(logits)
    token = token_ids[draw(token_ids, probs, noise_key(seed, step))]

Each `keep_*` filter returns a mask over the last axis, true for the tokens that stay.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real

import torch
from torch import Tensor

History = Sequence[int] | Sequence[Sequence[int]] | Tensor


def penalise_repeats(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make each id in `seen` less likely, once. Dividing would raise a negative logit."""
    old = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(old < 0, old * penalty, old / penalty))


def penalise_counts(logits: Tensor, output: Tensor, frequency: float, presence: float) -> Tensor:
    """Subtract `frequency` for every use of an id in `output`, and `presence` for any use."""
    counts = torch.zeros_like(logits).scatter_add(-1, output, logits.new_ones(output.shape))
    return logits - frequency * counts - presence * (counts > 0)


def apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Divide by the temperature. With the best logit moved to 0 first, nothing can overflow."""
    return (logits - logits.amax(-1, keepdim=True)) / temperature


def keep_top_k(logits: Tensor, k: int) -> Tensor:
    """The k best tokens, and any that tie with the last of them."""
    return logits >= logits.topk(min(k, logits.shape[-1])).values[..., -1:]


def keep_top_p(probs: Tensor, p: float) -> Tensor:
    """The fewest best tokens whose probabilities add up to p."""
    order = probs.argsort(stable=True).flip(-1)  # best first
    ranked = probs.gather(-1, order)
    mass_before = ranked.cumsum(-1) - ranked
    return torch.zeros_like(probs, dtype=torch.bool).scatter(-1, order, mass_before < p)


def keep_min_p(probs: Tensor, min_p: float) -> Tensor:
    """The tokens that are at least `min_p` times as likely as the best one."""
    return probs >= min_p * probs.amax(-1, keepdim=True)


def keep_typical(probs: Tensor, p: float) -> Tensor:
    """The tokens whose surprise is nearest the average surprise, until they add up to p."""
    entropy = torch.special.entr(probs).sum(-1, keepdim=True)
    distance = (-probs.log() - entropy).abs()
    ranked, order = distance.sort()
    last = (probs.gather(-1, order).cumsum(-1) < p).sum(-1, keepdim=True)
    return distance <= ranked.gather(-1, last.clamp(max=probs.shape[-1] - 1))


def noise_key(*parts: int | str) -> int:
    """The 63-bit seed of one draw, from the row's seed, the step and whatever sets it apart."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def exponential_noise(key: int | Tensor, token_ids: Tensor) -> Tensor:
    """An exponential random number for each id, made from the seed `key` and that id alone.

    So only the tokens that survive the filters need one, and there is no generator to carry.
    The constants are those of the SplitMix64 generator, written as signed 64-bit integers.
    """
    bits = token_ids * -7046029254386353131 + key
    for shift, multiplier in ((30, -4658895280553007687), (27, -7723592293110705685)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    uniform = ((bits >> 1) & (2**63 - 1)).float() / 2**63
    return -torch.log1p(-uniform.clamp(2**-63, 1 - 2**-24))


def draw(token_ids: Tensor, probs: Tensor, key: int) -> int:
    """The index of one candidate, each winning as often as its probability says.

    This is the Gumbel-max trick, with `key` as the seed of the noise. It is steadier than a running
    sum, since rounding matters only if the best two nearly tie.
    """
    return int((probs / exponential_noise(key, token_ids)).argmax())


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose a token. In order: bias, penalties, temperature, top-k, top-p, min-p, typical.

    A temperature of 0 or below is greedy, with the bias and penalties still applied. The repetition
    penalty counts the prompt and the output; the frequency and presence penalties, the output.
    `logit_bias` is `{id: a number to add to its logit}`, and -inf bans an id.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if self.logit_bias is not None:  # a copy, so that a change to the caller's dict is not ours
            object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        for name in (each.name for each in fields(Sampling)):  # not those that a subclass adds
            value = getattr(self, name)
            if name == "logit_bias" or (value is None and getattr(Sampling, name) is None):
                continue
            kind, word = (
                (Integral, "an integer") if name in ("top_k", "seed") else (Real, "a number")
            )
            if isinstance(value, bool) or not isinstance(value, kind):
                raise TypeError(f"{name} must be {word}, got {value!r}")
            if kind is Real and not math.isfinite(value):
                raise ValueError(f"{name} must be finite, got {value!r}")
        for name, allowed, rule in (
            ("top_k", self.top_k is None or self.top_k >= -1, "at least 1, or 0 or -1 for all"),
            ("top_p", self.top_p is None or 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", self.min_p is None or 0 <= self.min_p <= 1, "from 0 to 1"),
            ("typical_p", self.typical_p is None or 0 < self.typical_p <= 1, "above 0, at most 1"),
            ("repetition_penalty", self.repetition_penalty > 0, "above 0"),
        ):
            if not allowed:
                raise ValueError(f"{name} must be {rule}, got {getattr(self, name)!r}")

    def probabilities(
        self, logits: Tensor, prompt_ids: History = (), output_ids: History = ()
    ) -> Tensor:
        """The distribution [..., V] that is drawn from. A history is [T], or [..., T] by row."""
        rows = self.penalise(logits, prompt_ids, output_ids).reshape(-1, logits.shape[-1])
        result = torch.zeros_like(rows)
        for index, row in enumerate(rows):
            try:
                token_ids, probs = self.candidates(row)
            except ValueError as error:
                raise ValueError(f"row {index}: {error}") from None
            result[index, token_ids] = probs
        return result.view(logits.shape)

    def penalise(
        self, logits: Tensor, prompt_ids: History = (), output_ids: History = ()
    ) -> Tensor:
        """The first stage: logits [..., V] in float32, with the bias and penalties applied."""

        def as_ids(history: History) -> Tensor:
            ids = torch.as_tensor(history, dtype=torch.long, device=logits.device)
            return ids.expand(*logits.shape[:-1], -1)

        logits = logits.float()
        if self.logit_bias:
            ids, amounts = (tensor.to(logits.device) for tensor in self._bias_tensors)
            logits = logits.index_add(-1, ids, amounts.expand(*logits.shape[:-1], -1))
        if self.repetition_penalty != 1:
            seen = torch.cat([as_ids(prompt_ids), as_ids(output_ids)], -1)
            logits = penalise_repeats(logits, seen, self.repetition_penalty)
        if self.frequency_penalty or self.presence_penalty:
            output = as_ids(output_ids)
            logits = penalise_counts(logits, output, self.frequency_penalty, self.presence_penalty)
        return logits

    @cached_property
    def _bias_tensors(self) -> tuple[Tensor, Tensor]:
        """Made once, as a bias may name most of the vocabulary."""
        bias = self.logit_bias or {}
        return torch.tensor(list(bias)), torch.tensor(list(bias.values()), dtype=torch.float32)

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The second stage: from logits [V], the ids that can be drawn and their probabilities."""
        logits = logits.float()
        best = float(logits.amax())
        if math.isnan(best):
            raise ValueError("the logits contain NaN")
        if best == -math.inf:
            raise ValueError("no token is left to choose: every logit is -inf")
        if self.temperature <= 0:
            return logits.max(0, keepdim=True).indices, logits.new_ones(1)
        if best == math.inf:  # how some processors force a token
            logits = torch.where(logits == math.inf, 0.0, -math.inf)

        token_ids = torch.arange(len(logits), device=logits.device)
        # A temperature changes no rank, so top-k can go first.
        if self.top_k is not None and self.top_k > 0:
            token_ids = keep_top_k(logits, self.top_k).nonzero()[:, 0]
            logits = logits[token_ids]
        temperature = min(max(self.temperature, 1e-30), 1e30)  # what float32 can divide by
        probs = apply_temperature(logits, temperature).softmax(-1)

        def only(kept: Tensor) -> tuple[Tensor, Tensor]:
            left = probs[kept]
            return token_ids[kept], left / left.sum()

        if self.top_p is not None and self.top_p < 1:
            likely = _shortlist(probs, self.top_p)
            token_ids, probs = only(likely[keep_top_p(probs[likely], max(self.top_p, 1e-30))])
        if self.min_p:
            token_ids, probs = only(keep_min_p(probs, self.min_p).nonzero()[:, 0])
        if self.typical_p is not None and self.typical_p < 1:
            token_ids, probs = only(keep_typical(probs, self.typical_p).nonzero()[:, 0])
        return token_ids, probs


def distributions(samplings: Sequence[Sampling], logits: Tensor) -> Tensor:
    """`candidates` for a GPU: from logits [B, V] to probabilities [B, V], with no tensor read.

    A row for which `candidates` would raise an error is NaN.
    """
    alike = defaultdict(list)
    for row, s in enumerate(samplings):
        alike[s.temperature, s.top_k, s.top_p, s.min_p, s.typical_p].append(row)
    probs = torch.empty_like(logits)
    for rows in alike.values():
        probs[rows] = _filtered(samplings[rows[0]], logits[rows])
    return probs.where(logits.amax(-1, keepdim=True) > -math.inf, math.nan)


def _filtered(sampling: Sampling, logits: Tensor) -> Tensor:
    best, best_id = logits.max(-1, keepdim=True)
    if sampling.temperature <= 0:
        return torch.zeros_like(logits).scatter(-1, best_id, 1.0)
    logits = logits.where(best < math.inf, torch.where(logits == math.inf, 0.0, -math.inf))
    if sampling.top_k is not None and sampling.top_k > 0:
        logits = logits.where(keep_top_k(logits, sampling.top_k), -math.inf)
    probs = apply_temperature(logits, min(max(sampling.temperature, 1e-30), 1e30)).softmax(-1)
    for keep, value, off in (
        (keep_top_p, sampling.top_p, 1),
        (keep_min_p, sampling.min_p, 0),
        (keep_typical, sampling.typical_p, 1),
    ):
        if value is not None and value != off:
            probs = probs * keep(probs, max(value, 1e-30))
            probs = probs / probs.sum(-1, keepdim=True)
    return probs


def _checked_bias(bias: Mapping[int, float]) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise TypeError(
            f"logit_bias must be a dict of ids and numbers, got a {type(bias).__name__}"
        )
    for token, amount in bias.items():
        is_pair = isinstance(token, Integral) and isinstance(amount, Real)
        if not is_pair or bool in (type(token), type(amount)):
            raise TypeError(f"logit_bias must map ids to numbers, got {token!r}: {amount!r}")
        if token < 0 or not amount < math.inf:
            raise ValueError(
                f"logit_bias needs ids from 0 up and finite numbers or -inf, got {token}: {amount}"
            )
    return {int(token): float(amount) for token, amount in bias.items()}


def _shortlist(probs: Tensor, mass: float) -> Tensor:
    """Indices of the best tokens, enough to hold this mass, so top-p need not sort them all."""
    for floor in (1e-3, 1e-4, 1e-5, 1e-6, 0.0):
        likely = (probs > floor).nonzero()[:, 0]
        if float(probs[likely].sum()) > mass:
            break
    return likely
