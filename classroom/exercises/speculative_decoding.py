"""Checks for chapter 9."""

import random
from collections import Counter
from functools import cache

import torch
from torch import Tensor

from .briefly import call
from .checking import Attempt, Checks, WrongAnswer

check = Checks()
V = 5


@cache
def toy_logits(name: str, text: tuple[int, ...]) -> Tensor:
    """Logits [V] that depend on the model and on every token of the text."""
    draws = random.Random(f"{name} {text}")
    return torch.tensor([draws.uniform(-1, 1) for _ in range(V)])


class Toy:
    """Used like the chapter's `CachedModel`. It knows which tokens its cache holds."""

    def __init__(self, name: str) -> None:
        self.__name__, self.calls, self.held = name, 0, 0
        self._text: list[int] = []

    def feed(self, ids: list[int], keep: int = 1) -> Tensor:
        name, self.calls, text = self.__name__, self.calls + 1, self._text[: self.held]
        if self.calls > 200:
            raise WrongAnswer(f"it has called the {name} 200 times. Does the loop end?")
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise WrongAnswer(f"feed needs a list of Python ints, but got {ids!r}.")
        if ids[: self.held] != text:
            raise WrongAnswer(
                f"the {name} is fed {ids}, but its cache holds {text}.\nFeed the whole text. "
                "End a round at its first rejection, and rewind to just before the newest token."
            )
        if not 1 <= keep <= len(ids) - self.held:
            raise WrongAnswer(
                f"the {name} is fed {ids} with keep={keep}, but its cache already holds "
                f"{text}.\nOnly tokens that are run have logits. Feed the text and the guesses "
                "so far, keep one more than the guesses to verify, and rewind after each round."
            )
        if self.calls > 1 and len(ids) - self.held > keep + (name == "draft"):
            raise WrongAnswer(
                f"the {name} is fed {ids}, and its cache holds only {text}.\nSo it runs "
                "accepted tokens again. Rewind by no more than you must."
            )
        self._text, self.held = list(ids), len(ids)
        ends = range(len(ids) - keep + 1, len(ids) + 1)
        return torch.stack([toy_logits(name, tuple(ids[:end])) for end in ends])

    def rewind(self, length: int) -> None:
        self.held = min(self.held, length)


@check.exercise
def verify(attempt: Attempt) -> None:
    for guesses, choices, new, hint in (
        ([1, 2], [1, 0, 2], [1, 0], "After the accepted guesses comes the model's own choice."),
        ([1, 0, 1], [2, 0, 1, 1], [2], "A match after a rejection does not count."),
        ([2, 1], [2, 1, 0], [2, 1, 0], "If all are accepted, the last line gives one more token."),
        ([], [1], [1], "With no guesses, there is still the model's own token."),
    ):
        logits = torch.eye(3)[choices]
        got = call(attempt, guesses=guesses, logits=logits)
        attempt.require(isinstance(got, list), f"it should return a list, not {got!r}.")
        attempt.expect(got, new, hint=f"The model's choices are {choices}. {hint}")
        attempt.require(all(type(token) is int for token in got), "return Python ints.")


@check.exercise
def speculate(attempt: Attempt) -> None:
    prompt, text = [1, 2], [1, 2]
    for _ in range(20):
        text.append(int(toy_logits("target", tuple(text)).argmax()))
    greedy, limits = text[len(prompt) :], []

    def right_guesses(ids: list[int], limit: int) -> list[int]:
        limits.append(limit)
        attempt.require(
            ids == text[: len(ids)],
            f"the text has become {ids}, but the target would write {text[: len(ids)]}. "
            "Verify with keep=len(guesses) + 1.",
        )
        return text[len(ids) :][: max(limit, 0)]

    def second_guess_wrong(ids: list[int], limit: int) -> list[int]:
        return [(token + (n == 1)) % V for n, token in enumerate(right_guesses(ids, limit))]

    def no_guesses(ids: list[int], limit: int) -> list[int]:
        return right_guesses(ids, limit)[:0]

    def short_drafts(ids: list[int], limit: int) -> list[int]:
        return right_guesses(ids, limit)[:1]

    def guesses_the_stop(ids: list[int], limit: int) -> list[int]:
        return [stop for _ in right_guesses(ids, limit)[:1]]

    stop = next(token for n, token in enumerate(greedy) if n and token not in greedy[:n])
    for drafter, count, stop_id, rounds in (
        (no_guesses, 3, V, 3),
        (right_guesses, 8, V, 2),
        (second_guess_wrong, 8, V, 4),
        (right_guesses, 6, V, 2),
        (right_guesses, 9, V, 3),
        (short_drafts, 8, V, 4),
        (no_guesses, 12, stop, greedy.index(stop) + 1),
        (guesses_the_stop, 12, stop, greedy.index(stop) + 1),
        (right_guesses, 12, stop, greedy.index(stop) // 4 + 1),
    ):
        target, given = Toy("target"), list(prompt)
        limits.clear()
        got = attempt(target, drafter, given, count, 3, stop_id)
        want = greedy[: greedy.index(stop) + 1] if stop_id == stop else greedy[:count]
        attempt.expect(given, prompt, what="afterwards prompt_ids", hint="Work on a copy.")
        attempt.expect(
            got,
            want,
            slips={"Return only the new ids.": prompt + want},
            hint="End at max_new_tokens, or as soon as stop_id is among the verified tokens.",
        )
        attempt.expect(
            target.calls,
            rounds,
            what="the number of the target's calls",
            hint="Ask for as many guesses as there is room for, and check them all in one call.",
        )
        attempt.require(max(limits) <= 3, f"it asks for {max(limits)} guesses. The lookahead is 3.")
        attempt.require(
            target.held < len(prompt) + count,
            "near the end it feeds guesses that leave no room for the model's own token.",
        )


def shares_differ(tokens: list[int], probs: Tensor) -> bool:
    """Whether these draws are further from `probs` than chance would ever put them."""
    counts, expected = Counter(tokens), (len(tokens) * probs).tolist()
    return any(
        abs(counts[n] - e) > 5 * (e * (1 - e / len(tokens))) ** 0.5 for n, e in enumerate(expected)
    )


@check.exercise
def accept_or_resample(attempt: Attempt) -> None:
    p, q = torch.tensor([0.5, 0.3, 0.2, 0.0]), torch.tensor([0.2, 0.2, 0.5, 0.1])
    for guess, wanted, hint in (
        (0, [1.0, 0, 0, 0], "Where p is at least q, the guess is always accepted."),
        (3, [0.75, 0.25, 0, 0], "After a rejection, draw from p - q, where that is above 0."),
        (2, [0.45, 0.15, 0.4, 0], "Accept with probability p[guess] / q[guess]."),
    ):
        first = call(attempt, p=p, q=q, guess=guess)
        attempt.require(type(first) is int, f"it should return a Python int, not {first!r}.")
        tokens = [attempt.function(p, q, guess) for _ in range(3000)]
        counts = [tokens.count(n) for n in range(4)]
        attempt.require(
            not shares_differ(tokens, torch.tensor(wanted)),
            f"the ids 0 to 3 should come out about {[round(3000 * x) for x in wanted]} times,\n"
            f"but in 3,000 calls they come out {counts} times.\n{hint}",
        )


@check.exercise
def speculate_sampled(attempt: Attempt) -> None:
    prompt, temperature = [1, 2], 0.4

    def probs(name: str, text: list[int]) -> Tensor:
        return (toy_logits(name, tuple(text)) / temperature).softmax(-1)

    def run(count: int, rejected: tuple[int, ...]) -> tuple[list[int], int]:
        """The new ids and the number of the target's calls, if the rule rejects these guesses."""
        seen: list[tuple[Tensor, Tensor, int, int]] = []

        def rule(p: Tensor, q: Tensor, guess: int) -> int:
            attempt.require(type(guess) is int, f"a guess should be a Python int, not {guess!r}.")
            seen.append((p, q, guess, (guess + (len(seen) in rejected)) % V))
            return seen[-1][3]

        target, given = Toy("target"), list(prompt)
        new = attempt(target, Toy("draft"), given, count, 2, temperature, rule)
        attempt.expect(given, prompt, what="afterwards prompt_ids", hint="Work on a copy.")
        attempt.require(
            isinstance(new, list) and len(new) == count and all(type(t) is int for t in new),
            f"it should return a list of {count} new ids, as Python ints, but returns {new!r}.",
        )
        at = in_round = 0
        for p, q, guess, token in seen:
            attempt.require(at < count - 1, "its guesses leave no room for the target's own token.")
            text = prompt + new[:at]
            for name, letter, got in (("target", "p", p), ("draft", "q", q)):
                attempt.expect(
                    got,
                    probs(name, text),
                    what=f"the rule's {letter} after {text}",
                    hint=f"It is the {name}'s distribution just before that guess, with the "
                    "temperature. A round ends at a rejection, or with one draw from the target.",
                )
            attempt.expect(
                new[at], token, what=f"new id {at}", hint="Append what the rule returns."
            )
            in_round = in_round + 1 if token == guess else 0
            at, in_round = (at + 2, 0) if in_round == 2 else (at + 1, in_round)
        return new, target.calls

    for count, rejected, rounds in ((6, (), 2), (7, (0, 2), 4), (5, (), 2), (4, (1, 2), 3)):
        hint = "Guess as far as the lookahead allows, and feed all of the guesses in one call."
        calls = run(count, rejected)[1]
        attempt.expect(calls, rounds, what="the number of the target's calls", hint=hint)

    texts = [run(2, ())[0] for _ in range(400)]  # a guess that is accepted, and then one more
    attempt.require(
        not shares_differ([first for first, _ in texts], probs("draft", prompt)),
        "over 400 calls, the guesses do not follow q. Draw them, and do not take the best.",
    )
    lasts = torch.stack([probs("target", [*prompt, first]) for first, _ in texts])
    ranks = [int((p > p[last]).sum()) for p, (_, last) in zip(lasts, texts, strict=True)]
    attempt.require(
        not shares_differ(ranks, lasts.sort(descending=True).values.mean(0)),
        "over 400 calls, the token after the last accepted guess does not follow the last p.",
    )


@check.exercise
def rule_outcome(attempt: Attempt) -> None:
    draft, accept, fallback = torch.tensor([[0.8, 0.2], [0.5, 1.0], [0.25, 0.75]])
    attempt.expect(
        attempt(draft.clone(), accept.clone(), fallback.clone()),
        torch.tensor([0.5, 0.5]),
        slips={
            "Those are the accepted guesses. Add what follows a rejection.": draft * accept,
            "A rejection is not drawn again from the draft, but from fallback.": draft
            * accept
            / 0.6,
            "Rejecting one token can lead to any other. Use the total chance of a rejection.": (
                draft * accept + draft * (1 - accept) * fallback
            ),
        },
    )
    draft, fallback = torch.tensor([[0.1, 0.6, 0.3], [0.7, 0.0, 0.3]])
    attempt.expect(
        attempt(draft.clone(), torch.ones(3), fallback.clone()),
        draft,
        hint="If every guess is accepted, the fallback is never used.",
    )
    attempt.expect(
        attempt(draft.clone(), torch.zeros(3), fallback.clone()),
        fallback,
        hint="If every guess is rejected, only the fallback matters.",
    )
