"""Right answers to chapter 9, in another style than the course's."""

from itertools import takewhile

import torch


def my_verify(guesses, logits):
    good = list(takewhile(lambda n: logits[n].argmax() == guesses[n], range(len(guesses))))
    return [*guesses[: len(good)], logits[len(good)].argmax().item()]


def my_speculate(target, drafter, prompt_ids, max_new_tokens, lookahead, stop_id):
    new = []
    while len(new) < max_new_tokens and stop_id not in new:
        text = prompt_ids + new
        target.rewind(len(text) - 1)
        guesses = drafter(text, lookahead)[: max_new_tokens - len(new) - 1]
        choices = target.feed(text + guesses, len(guesses) + 1).argmax(-1).tolist()
        for choice, guess in zip(choices, [*guesses, None], strict=True):
            new.append(choice)
            if choice != guess:
                break
    return new[: new.index(stop_id) + 1] if stop_id in new else new


def my_accept_or_resample(p, q, guess):
    if torch.rand(1).item() * q[guess] >= p[guess]:
        shortfall = p - torch.minimum(p, q)
        return (shortfall / torch.empty_like(p).exponential_()).argmax().item()
    return guess


def my_speculate_sampled(target, draft, prompt_ids, max_new_tokens, lookahead, temperature, rule):
    new = []
    while len(new) != max_new_tokens:
        text = prompt_ids + new
        for model in (target, draft):
            model.rewind(len(text) - 1)
        K, pairs = min(lookahead, max_new_tokens - len(new) - 1), []
        while len(pairs) < K:
            q = torch.softmax(draft.feed(text)[-1] / temperature, 0)
            text = [*text, q.multinomial(1).item()]
            pairs.append((q, text[-1]))
        for p in torch.softmax(target.feed(text, keep=K + 1) / temperature, 1):
            q, guess = pairs.pop(0) if pairs else (None, None)
            new.append(p.multinomial(1).item() if q is None else rule(p, q, guess))
            if new[-1] != guess:
                break
    return new


def my_rule_outcome(draft, accept, fallback):
    return draft * accept + (draft @ (1 - accept)) * fallback
