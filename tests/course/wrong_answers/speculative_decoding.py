"""Typical wrong answers to chapter 9, each named `exercise__slip`."""

from functools import partial

import torch


def rule_outcome__scales_up_what_was_accepted(draft, accept, fallback):
    return draft * accept / (draft * accept).sum()


def rule_outcome__rejects_token_by_token(draft, accept, fallback):
    return draft * accept + draft * (1 - accept) * fallback


def verify__leaves_out_the_models_own(guesses, logits):
    return [g for g, c in zip(guesses, logits.argmax(-1).tolist(), strict=False) if g == c]


def verify__goes_on_after_a_rejection(guesses, logits):
    choices = logits.argmax(-1).tolist()
    return choices[: sum(g == c for g, c in zip(guesses, choices, strict=False)) + 1]


def speculate_with(target, drafter, prompt_ids, count, lookahead, stop_id, slip):
    ids, end = list(prompt_ids), len(prompt_ids) + count
    while len(ids) < end:
        limit = lookahead if slip == "overshoots" else min(lookahead, end - len(ids) - 1)
        guesses = drafter(ids, 0 if slip == "never_guesses" else limit)
        choices = target.feed(ids + guesses, len(guesses) + 1).argmax(-1).tolist()
        for choice, guess in zip(choices, [*guesses, None], strict=True):
            ids.append(choice)
            if choice != guess or (choice == stop_id and slip != "checks_only_the_last_token"):
                break
        was_guessed = stop_id in guesses
        if ids[-1] == stop_id and (was_guessed or slip != "stops_only_at_a_guess"):
            break
        if was_guessed and slip == "stops_at_a_rejected_guess":
            break
        lengths = {"never_rewinds": 99, "rewinds_too_little": len(ids), "starts_afresh": 0}
        target.rewind(lengths.get(slip, len(ids) - 1))
    return ids[len(prompt_ids) :]


speculate__stops_only_at_a_guess = partial(speculate_with, slip="stops_only_at_a_guess")
speculate__stops_at_a_rejected_guess = partial(speculate_with, slip="stops_at_a_rejected_guess")
speculate__overshoots = partial(speculate_with, slip="overshoots")
speculate__never_guesses = partial(speculate_with, slip="never_guesses")
speculate__checks_only_the_last_token = partial(speculate_with, slip="checks_only_the_last_token")
speculate__never_rewinds = partial(speculate_with, slip="never_rewinds")
speculate__rewinds_too_little = partial(speculate_with, slip="rewinds_too_little")
speculate__starts_afresh = partial(speculate_with, slip="starts_afresh")


def rule_with(p, q, guess, slip):
    chance = {"accepts_by_p": p[guess], "never_gambles": float(p[guess] >= q[guess])}
    if torch.rand(()) < chance.get(slip, p[guess] / q[guess]):
        return guess
    weights = {"draws_from_p": p, "draws_from_the_distance": (p - q).abs()}
    return int(weights.get(slip, (p - q).clamp(min=0)).multinomial(1))


accept_or_resample__accepts_by_p = partial(rule_with, slip="accepts_by_p")
accept_or_resample__never_gambles = partial(rule_with, slip="never_gambles")
accept_or_resample__draws_from_p = partial(rule_with, slip="draws_from_p")
accept_or_resample__draws_from_the_distance = partial(rule_with, slip="draws_from_the_distance")


def sample_with(target, draft, prompt_ids, count, lookahead, temperature, rule, slip):
    ids, end = list(prompt_ids), len(prompt_ids) + count
    while len(ids) < end:
        guesses, qs = [], []
        for _ in range(min(lookahead, end - len(ids) - 1)):
            scale = 1 if slip == "gives_q_no_temperature" else temperature
            qs.append(q := (draft.feed(ids + guesses)[0] / scale).softmax(-1))
            guesses.append(int(q.argmax() if slip == "guesses_greedily" else q.multinomial(1)))
        ps = (target.feed(ids + guesses, len(guesses) + 1) / temperature).softmax(-1)
        for n, guess in enumerate(guesses):
            ids.append(rule(ps[n + (slip == "takes_the_next_p")], qs[n], guess))
            if ids[-1] != guess and slip != "goes_on_after_a_rejection":
                break
        else:
            last = ps[0 if slip == "ends_from_the_first_p" else -1]
            ids.append(int(last.argmax() if slip == "ends_greedily" else last.multinomial(1)))
        target.rewind(len(ids) - 1)
        if slip != "forgets_the_drafts_cache":
            draft.rewind(len(ids) - 1)
    return ids[len(prompt_ids) :]


speculate_sampled__gives_q_no_temperature = partial(sample_with, slip="gives_q_no_temperature")
speculate_sampled__guesses_greedily = partial(sample_with, slip="guesses_greedily")
speculate_sampled__takes_the_next_p = partial(sample_with, slip="takes_the_next_p")
speculate_sampled__goes_on_after_a_rejection = partial(
    sample_with, slip="goes_on_after_a_rejection"
)
speculate_sampled__ends_from_the_first_p = partial(sample_with, slip="ends_from_the_first_p")
speculate_sampled__ends_greedily = partial(sample_with, slip="ends_greedily")
speculate_sampled__forgets_the_drafts_cache = partial(sample_with, slip="forgets_the_drafts_cache")
