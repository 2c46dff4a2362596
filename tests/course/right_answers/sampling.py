"""Right answers to chapter 2 in another style than the course's. Each stands by itself."""

import math

import torch


def my_top_k_filter(logits, k):
    result = logits.clone()
    result[logits.argsort(descending=True)[k:]] = float("-inf")
    return result


def my_top_p_filter(logits, p):
    order = torch.argsort(-logits)
    sums = torch.softmax(logits[order].double(), dim=0).cumsum(dim=0)
    kept = order[: int((sums < p).sum()) + 1]
    result = torch.full_like(logits, -math.inf)
    result[kept] = logits[kept]
    return result


def my_pick_token(logits, temperature, top_k, top_p, generator):
    if not temperature:
        return logits.max(dim=0).indices.item()
    best, ids = logits.topk(min(top_k or len(logits), len(logits)))
    sums = torch.softmax(best.double() / temperature, dim=0).cumsum(dim=0)
    if top_p is not None:
        sums = sums[: int((sums < top_p).sum()) + 1]
    dart = torch.rand((), generator=generator, dtype=torch.float64) * sums[-1]
    return ids[(sums < dart).sum()].item()


def my_sample_rows(
    model, prompt_ids, max_new_tokens, seeds, cache, *, temperature=1.0, top_k=None, top_p=None
):
    from tutorial_code.minimal import top_k_filter, top_p_filter

    def gumbel_max(logits, generator):
        if temperature == 0:
            return logits.argmax()
        logits = top_k_filter(logits / temperature, top_k) if top_k else logits / temperature
        logits = top_p_filter(logits, top_p) if top_p else logits
        uniform = torch.rand(logits.shape, generator=generator, dtype=torch.float64)
        return (logits - (-uniform.log()).log()).argmax()

    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    text = torch.tensor(prompt_ids).repeat(len(seeds), 1)
    done = 0
    while text.shape[1] < len(prompt_ids) + max_new_tokens:
        positions = torch.arange(done, text.shape[1]).repeat(len(seeds), 1)
        logits = model(text[:, done:], positions, cache=cache)[:, -1]
        done = text.shape[1]
        text = torch.column_stack([text, torch.stack([*map(gumbel_max, logits, generators)])])
    return text[:, len(prompt_ids) :].tolist()


def my_penalise_repeats(logits, seen, penalty):
    was_seen = torch.isin(torch.arange(len(logits)), seen)
    return torch.where(was_seen, logits / penalty ** logits.sign(), logits)


def my_min_p_from_logits(logits, min_p):
    gap = logits.max(dim=-1).values.unsqueeze(-1) - logits
    return ~(gap > -math.log(min_p))
