"""Right answers to chapter 0 in another style than the course's. Each stands by itself."""

import torch


def my_to_probabilities(logits):
    weights = torch.exp(logits - torch.max(logits, dim=-1).values.unsqueeze(-1))
    return torch.nn.functional.normalize(weights, p=1, dim=-1)


@torch.no_grad()
def my_greedy(model, prompt_ids, max_new_tokens):
    text = torch.tensor(prompt_ids).unsqueeze(0)
    while text.size(1) < len(prompt_ids) + max_new_tokens:
        logits = model(text, torch.ones_like(text).cumsum(1) - 1)
        text = torch.cat((text, logits.argmax(dim=2)), dim=1)
    return text[0, len(prompt_ids) :].tolist()


@torch.no_grad()
def my_generate_until(model, prompt_ids, stop_id, max_new_tokens):
    new = []
    while len(new) < max_new_tokens and stop_id not in new:
        text = torch.tensor([[*prompt_ids, *new]])
        logits = model(text, torch.arange(text.size(1)).unsqueeze(0))
        new += logits.flatten().topk(1).indices.tolist()
    return new


def my_text_log_probability(logits, ids):
    targets = torch.tensor(ids[1:], dtype=torch.long)
    return -torch.nn.functional.cross_entropy(logits[:-1], targets, reduction="sum").item()
