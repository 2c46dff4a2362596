"""Right answers to chapter 10, in another style than the course's."""

import torch


def my_render(messages):
    lines = []
    for each in messages:
        lines += ["<|im_start|>" + each["role"], each["content"] + "<|im_end|>"]
    return "\n".join([*lines, "<|im_start|>assistant", ""])


def my_common_length(one, other):
    return max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])


class MyKeptCache:
    """Keeps a longer text's end when it can, feeds in chunks, and starts afresh after a fault."""

    def __init__(self, capacity):
        from tutorial_code.minimal import Cache

        self.store, self.text = Cache(capacity), ()

    def read(self, model, ids):
        before, self.text = self.text, ()
        start = min(len(ids) - 1, len(before))
        while before[:start] != tuple(ids[:start]):
            start -= 1
        for positions in torch.arange(start, len(ids)).split(64):
            logits = model(torch.tensor(ids)[positions][None], positions[None], cache=self.store)
        self.text = before if before[: len(ids)] == tuple(ids) else tuple(ids)
        return logits.flatten()


def my_make_room(messages, size, limit, target):
    kept = list(messages)
    if size(kept) > limit:
        while size(kept) > target and sum(each["role"] == "user" for each in kept) > 1:
            del kept[1]
            while kept[1]["role"] != "user":
                del kept[1]
    if size(kept) > limit:
        raise ValueError("too long")
    return kept
