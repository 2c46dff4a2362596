"""Typical wrong answers to chapter 0, each named `exercise__slip`."""

import torch


def to_probabilities__overflows(logits):
    return logits.exp() / logits.exp().sum(-1, keepdim=True)


def to_probabilities__sums_over_all_rows(logits):
    weights = (logits - logits.max()).exp()
    return weights / weights.sum()


def to_probabilities__shifts_all_rows_alike(logits):
    weights = (logits - logits.max()).exp()
    return weights / weights.sum(-1, keepdim=True)


def to_probabilities__subtracts_the_mean(logits):
    weights = (logits - logits.mean(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def to_probabilities__calls_softmax(logits):
    return logits.softmax(-1)


def to_probabilities__calls_log_softmax(logits):
    return torch.nn.functional.log_softmax(logits, -1).exp()


def next_id(model, ids):
    return int(model(torch.tensor([ids]), torch.arange(len(ids))[None])[0, -1].argmax())


def greedy__returns_the_prompt_too(model, prompt_ids, max_new_tokens):
    ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        ids.append(next_id(model, ids))
    return ids


def greedy__never_feeds_the_new_ids(model, prompt_ids, max_new_tokens):
    return [next_id(model, prompt_ids) for _ in range(max_new_tokens)]


def greedy__feeds_only_the_last_token(model, prompt_ids, max_new_tokens):
    new = []
    for _ in range(max_new_tokens):
        new.append(next_id(model, new[-1:] or prompt_ids))
    return new


def greedy__gives_every_token_position_zero(model, prompt_ids, max_new_tokens):
    ids = torch.tensor([prompt_ids])
    for _ in range(max_new_tokens):
        ids = torch.cat([ids, model(ids, torch.zeros_like(ids)).argmax(-1)], 1)
    return ids[0, len(prompt_ids) :].tolist()


def greedy__changes_the_prompt(model, prompt_ids, max_new_tokens):
    for _ in range(max_new_tokens):
        prompt_ids.append(next_id(model, prompt_ids))
    return prompt_ids[-max_new_tokens:]


def greedy__returns_tensors(model, prompt_ids, max_new_tokens):
    new = []
    for _ in range(max_new_tokens):
        new.append(torch.tensor(next_id(model, prompt_ids + new)))
    return new


def generate_until__feeds_only_the_last_token(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    while len(new) < max_new_tokens and stop_id not in new:
        new.append(next_id(model, new[-1:] or prompt_ids))
    return new


def generate_until__drops_the_stop_token(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    while len(new) < max_new_tokens and (token := next_id(model, prompt_ids + new)) != stop_id:
        new.append(token)
    return new


def generate_until__looks_in_the_prompt(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    while len(new) < max_new_tokens and stop_id not in prompt_ids + new:
        new.append(next_id(model, prompt_ids + new))
    return new


def generate_until__stops_at_the_prompts_end(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    while len(new) < max_new_tokens and (prompt_ids + new)[-1] != stop_id:
        new.append(next_id(model, prompt_ids + new))
    return new


def generate_until__changes_the_prompt(model, prompt_ids, stop_id, max_new_tokens):
    start = len(prompt_ids)
    for _ in range(max_new_tokens):
        prompt_ids.append(next_id(model, prompt_ids))
        if prompt_ids[-1] == stop_id:
            break
    return prompt_ids[start:]


def text_log_probability__forgets_the_shift(logits, ids):
    return float(logits.log_softmax(-1)[range(len(ids)), ids].sum())


def text_log_probability__multiplies_first(logits, ids):
    return float(logits.softmax(-1)[range(len(ids) - 1), ids[1:]].double().prod().log())


def text_log_probability__adds_logits(logits, ids):
    return float(logits[range(len(ids) - 1), ids[1:]].sum())


def generate_until__cuts_afterwards(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    for _ in range(max_new_tokens):
        new.append(next_id(model, prompt_ids + new))
    return new[: new.index(stop_id) + 1] if stop_id in new else new


def greedy__slices_from_minus_zero(model, prompt_ids, max_new_tokens):
    ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        ids.append(next_id(model, ids))
    return ids[-max_new_tokens:]
