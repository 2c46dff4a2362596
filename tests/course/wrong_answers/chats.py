"""Typical wrong answers to chapter 10, each named `exercise__slip`."""

import torch

from tutorial_code.minimal import Cache
from tutorial_code.text.tokenising import common_length

OPENING = "<|im_start|>assistant\n"


def _text(messages, end="\n"):
    return "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>{end}" for m in messages)


def render__has_no_generation_prompt(messages):
    return _text(messages)


def render__ends_without_a_newline(messages):
    return _text(messages) + OPENING.strip()


def render__has_no_newline_between_messages(messages):
    return _text(messages, end="") + OPENING


def render__strips_the_content(messages):
    return _text([m | {"content": m["content"].strip()} for m in messages]) + OPENING


def render__adds_to_the_messages(messages):
    messages.append({"role": "assistant", "content": ""})
    return _text(messages).removesuffix("<|im_end|>\n")


def common_length__counts_every_match(one, other):
    return sum(a == b for a, b in zip(one, other, strict=False))


def common_length__forgets_that_there_may_be_no_difference(one, other):
    for i, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return i


def common_length__takes_the_first_list_for_the_shorter(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def common_length__is_all_or_nothing(one, other):
    return len(one) if other[: len(one)] == one else 0


class _Kept:
    def __init__(self, capacity):
        self.cache, self.ids = Cache(capacity), []

    def good(self, ids):
        return common_length(self.ids, ids[:-1])

    def run(self, model, ids, good):
        return model(torch.tensor([ids[good:]]), torch.arange(good, len(ids))[None], self.cache)[
            0, -1
        ]

    def read(self, model, ids):
        good = self.good(ids)
        self.ids = self.ids[:good]
        logits = self.run(model, ids, good)
        self.ids = list(ids)
        return logits


class KeptCache__skips_by_count(_Kept):
    def good(self, ids):
        return min(len(self.ids), len(ids) - 1)


class KeptCache__may_feed_nothing(_Kept):
    def good(self, ids):
        return common_length(self.ids, ids)


class KeptCache__starts_afresh_at_any_change(_Kept):
    def good(self, ids):
        return len(self.ids) if ids[:-1][: len(self.ids)] == self.ids else 0


class KeptCache__always_goes_back_one(_Kept):
    def good(self, ids):
        return max(0, common_length(self.ids, ids) - 1)


class KeptCache__counts_positions_from_0(_Kept):
    def run(self, model, ids, good):
        return super().run(model, ids[good:], 0)


class KeptCache__leaves_out_the_cache(_Kept):
    def run(self, model, ids, good):
        return model(torch.tensor([ids[good:]]), torch.arange(good, len(ids))[None])[0, -1]


class KeptCache__notes_nothing(_Kept):
    def read(self, model, ids):
        return self.run(model, ids, self.good(ids))


class KeptCache__keeps_the_callers_list(_Kept):
    def read(self, model, ids):
        logits = super().read(model, ids)
        self.ids = ids
        return logits


class KeptCache__forgets_too_late(_Kept):
    def read(self, model, ids):
        logits = self.run(model, ids, self.good(ids))
        self.ids = list(ids)
        return logits


class KeptCache__notes_too_soon(_Kept):
    def read(self, model, ids):
        good, self.ids = self.good(ids), list(ids)
        return self.run(model, ids, good)


def _make_room(messages, size, limit, target, starts=None, system=1):
    if size(messages) <= limit:
        return messages
    for start in starts or [i for i, m in enumerate(messages) if m["role"] == "user"]:
        shorter = messages[:system] + messages[start:]
        if size(shorter) <= target:
            break
    if size(shorter) > limit:
        raise ValueError("too long")
    return shorter


def make_room__drops_only_what_it_must(messages, size, limit, target):
    return _make_room(messages, size, limit, limit)


def make_room__does_not_wait_for_the_limit(messages, size, limit, target):
    return _make_room(messages, size, target, target)


def make_room__drops_single_messages(messages, size, limit, target):
    return _make_room(messages, size, limit, target, starts=range(1, len(messages)))


def make_room__drops_pairs(messages, size, limit, target):
    return _make_room(messages, size, limit, target, starts=range(1, len(messages), 2))


def make_room__drops_the_system_prompt(messages, size, limit, target):
    return _make_room(messages, size, limit, target, system=0)


def make_room__never_raises(messages, size, limit, target):
    try:
        return _make_room(messages, size, limit, target)
    except ValueError:
        return messages


def make_room__raises_over_the_target(messages, size, limit, target):
    return messages if size(messages) <= limit else _make_room(messages, size, target, target)


def make_room__changes_the_list(messages, size, limit, target):
    messages[:] = _make_room(messages, size, limit, target)
    return messages


def render__opens_no_reply_after_a_reply(messages):
    return _text(messages) + OPENING * (messages[-1]["role"] != "assistant")


def common_length__compares_with_is(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a is not b), min(len(one), len(other)))


def make_room__starts_turns_only_after_a_reply(messages, size, limit, target):
    if size(messages) <= limit:
        return messages
    roles = [m["role"] for m in messages]
    for start in range(1, len(messages)):
        if roles[start] == "user" and roles[start - 1] in ("system", "assistant"):
            shorter = messages[:1] + messages[start:]
            if size(shorter) <= target:
                break
    if size(shorter) > limit:
        raise ValueError("too long")
    return shorter
