"""Checks for chapter 10."""

from contextlib import suppress
from copy import deepcopy
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .briefly import expect
from .checking import Attempt, Checks, WrongAnswer
from .toys import ToyModel, V

check = Checks()

Messages = list[dict[str, str]]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
OPENING = "<|im_start|>assistant\n"


@check.exercise
def render(attempt: Attempt) -> None:
    def text(messages: Messages, end: str = "<|im_end|>\n", after_role: str = "\n") -> str:
        return "".join(f"<|im_start|>{m['role']}{after_role}{m['content']}{end}" for m in messages)

    for chat in (
        [("system", "Be brief."), ("user", "Hi")],
        [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")],
        [("system", ""), ("user", " {x}\n"), ("assistant", "\nf()"), ("tool", "1"), ("tool", "1")],
        [("system", "S"), ("user", "A"), ("assistant", "B")],
    ):
        messages = [{"role": role, "content": content} for role, content in chat]
        given, whole = deepcopy(messages), text(messages)
        stripped = [m | {"content": m["content"].strip()} for m in messages]
        slips = {
            "The generation prompt is missing, so the model would have to write it.": whole,
            "The generation prompt ends in a newline too.": whole + OPENING[:-1],
            "Leave the assistant's message open: the model writes its <|im_end|>.": (
                f"{whole}{OPENING}<|im_end|>\n"
            ),
            "A newline follows each <|im_end|>.": text(messages, end="<|im_end|>") + OPENING,
            "A newline follows each role.": text(messages, after_role="") + OPENING,
            "Leave the white space of a content as it is.": text(stripped) + OPENING,
        }
        hint = "Each message is <|im_start|>, its role, \\n, its content, <|im_end|> and \\n."
        attempt.expect(attempt(given), whole + OPENING, slips=slips, hint=hint)
        attempt.require(given == messages, "it changes the messages, which the next turn needs.")


def shared_length(one: list[int], other: list[int]) -> int:
    return max(size for size in range(min(len(one), len(other)) + 1) if one[:size] == other[:size])


@check.exercise
def common_length(attempt: Attempt) -> None:
    short = [list(ids) for size in range(4) for ids in product([0, 1], repeat=size)]
    for one, other in [
        ([5, 6, 7], [5, 6, 9]),
        ([5, 6, 7], [5, 6, 7, 8, 9]),
        ([5, 6, 7, 8], [5, 4, 7, 8]),
        ([5, 6, 7, 8], [5, 6]),
        ([1, 12, 3], [1, 123]),
        (list(range(1000, 1003)), list(range(1000, 1004))),  # equal, but not the same objects
        *product(short, repeat=2),
    ]:
        want, given = shared_length(one, other), (list(one), list(other))
        slips = {
            "Return how many there are, and not the ids themselves.": one[:want],
            "Stop at the first difference. Ids that agree after it do not count.": sum(
                a == b for a, b in zip(one, other, strict=False)
            ),
            "That is the index of the last id that agrees. Return how many agree.": want - 1,
        }
        hint = "Count the ids before the first difference."
        if want == min(len(one), len(other)):
            hint = "When there is no difference, all of the shorter list counts, and no more."
        attempt.expect(attempt(*given), want, slips=slips, hint=hint)
        attempt.require(given == (one, other), "it changes a list that it was given.")


class Interrupt(BaseException):
    """Stands for Ctrl-C. Like KeyboardInterrupt, it is no Exception."""


class InterruptedModel(ToyModel):
    def __call__(self, ids: Tensor, positions: Tensor, cache: Any = None, keep: int = 1) -> Tensor:
        super().__call__(ids, positions, cache, keep)
        with suppress(AttributeError):  # the last layer had not got as far as its slots
            cache.values[len(self.layers) - 1][:, :, positions[0]] = 0
        raise Interrupt


def read(attempt: Attempt, kept: Any, held: list[int], ids: list[int], hint: str = "") -> None:
    """Read `ids` with a cache that holds `held`. With a `hint`, only the logits are judged."""
    model, given, good = ToyModel(), list(ids), shared_length(held, ids[:-1])
    attempt.last_call += f"\nthen read(model, {ids})"
    try:
        got = kept.read(model, given)
    except (IndexError, RuntimeError) as error:
        if model.calls and model.calls[-1].ids == [[]]:
            advice = hint or "The last one must always run, for its logits."
            raise WrongAnswer(f"it gives the model no tokens. {advice}") from error
        raise
    attempt.require(given == ids, "it changes the caller's list.")
    fed = [pair for c in model.calls for pair in zip(c.positions[0], c.ids[0], strict=True)]
    for position, token_id in fed:
        attempt.require(
            ids[position : position + 1] == [token_id],
            f"it gives the model the id {token_id} at position {position}, which is not where it "
            "stands in the list. The first id that you feed comes after all those that you keep.",
        )
    want = ToyModel()(torch.tensor([ids]), torch.arange(len(ids))[None])[0, -1]
    advice = "They should be as without a cache. Does the model get self.cache, at every call?"
    if getattr(got, "shape", None) != want.shape:
        raise WrongAnswer(f"it should return the last token's logits, of shape {list(want.shape)}.")
    if fed and fed[0][0] > good:
        advice = hint or (
            f"It starts at position {fed[0][0]}, but the cache is good for only {good} of these "
            "ids. Compare them with the ids that it holds now, those of the last call."
        )
    expect(attempt, got, want, what="the logits", hint=advice, tolerance=1e-3)
    attempt.require(
        hint or len(fed) <= len(ids) - good,
        f"the logits are right, but it computes {len(fed)} tokens where {len(ids) - good} will "
        f"do. The cache was good for {good} of these ids. Does self.ids say so?",
    )


@check.exercise
def KeptCache(attempt: Attempt) -> None:
    for lists in (
        [[5, 6, 7], [5, 6, 7, 8, 9], [5, 6, 7, 8, 9, 3]],
        [[5, 6, 7, 8], [5, 4, 7, 8, 9], [5, 6, 7, 8, 9, 1]],
        [[5, 6, 7], [5, 6, 7]],
        [[5, 6, 7, 8], [5, 6], [5, 6, 2], [5, 6, 7, 8, 9]],
        [[5, 6, 7, 8], [5, 4], [5, 4, 7, 8, 9]],
        [[5], [6], [6, 5]],
    ):
        kept = attempt(16)
        for held, ids in zip([[], *lists], lists, strict=False):
            read(attempt, kept, held, ids)

    kept, ids = attempt(16), [5, 6, 7]
    attempt.last_call += f"\nthen read(model, {ids}), after which the caller changes its list"
    kept.read(ToyModel(), ids)
    ids[1:] = [4, 7, 8]
    read(attempt, kept, [5, 6, 7], ids, "self.ids changed with the caller's list. Keep a copy.")

    for ids, hint in (
        ([5, 6, 7, 8, 9], "The interrupted call overwrote slots. Forget their ids before a call."),
        ([5, 4, 3, 2, 1], "The interrupted call never finished. Note its ids only after a call."),
    ):
        kept = attempt(16)
        read(attempt, kept, [], [5, 6, 7, 8])
        attempt.last_call += "\nthen read(model, [5, 4, 3, 2]), with Ctrl-C while the model runs"
        with suppress(Interrupt):
            kept.read(InterruptedModel(), [5, 4, 3, 2])
            raise WrongAnswer("the interrupt should reach the caller.")
        read(attempt, kept, [5], ids, hint)  # to start afresh would be right too

    kept, held = attempt(32), [1]
    read(attempt, kept, [], held)
    for _ in range(8):
        ids = held[: int(torch.randint(len(held) + 1, []))] + torch.randint(V, [3]).tolist()
        read(attempt, kept, held, ids)
        held = ids


@check.exercise
def make_room(attempt: Attempt) -> None:
    def size(messages: Messages) -> int:
        return 10 * len(messages)

    def names(messages: Any) -> Any:
        listed = isinstance(messages, list | tuple) and all(isinstance(m, dict) for m in messages)
        return " ".join(m["content"] for m in messages) if listed else messages

    plain, tools = "s u1 a1 u2 a2 u3 a3 u4", "s u1 a1 t1 a1 u2 a2 u3 a3 t3"
    cases = [
        (
            plain,
            70,
            60,
            "s u2 a2 u3 a3 u4",
            "Drop as few turns as you can. The target itself fits.",
        ),
        (plain, 70, 45, "s u3 a3 u4", "Once over the limit, go on down to the target."),
        (plain, 80, 40, plain, "Nothing goes while the size is within the limit, or just at it."),
        (plain, 70, 55, "s u3 a3 u4", "A turn goes whole: the question, and its reply too."),
        (tools, 90, 80, "s u2 a2 u3 a3 t3", "A turn runs to the next user message, however far."),
        (tools, 40, 20, "s u3 a3 t3", "The last turn stays, whole, even if it is over the target."),
        ("s u1 a1 t1 u2 u3 a3 u4", 70, 50, "s u2 u3 a3 u4", "Every user message starts a turn."),
        ("s u a u a u a u", 70, 45, "s u a u", "A user may send the same message twice."),
        (tools, 30, 20, None, ""),
        ("s u1", 10, 10, None, ""),
    ]
    for chat, limit, target, want, hint in cases:
        messages = [{"role": ROLES[name[0]], "content": name} for name in chat.split()]
        given = deepcopy(messages)
        try:
            got = attempt(given, size, limit, target)
        except ValueError as error:
            if want is None:
                continue
            raise WrongAnswer(
                f"it raises {error!r}, but the last turn is within the limit."
            ) from error
        finally:
            attempt.last_call = (
                f"{attempt.name}(messages, size, {limit=}, {target=}),\n"
                f"with the messages {chat}, of 10 tokens each (s is system, u user, a assistant, "
                "t tool)"
            )
        attempt.require(want, "it should raise a ValueError: the last turn is over the limit.")
        if isinstance(names(got), str) and not names(got).startswith("s"):
            hint = "The system prompt always stays, in front."
        elif isinstance(got, list) and size(got) > max(target, 10 * len(str(want).split())):
            hint += " Is `size` of your whole list, with the system prompt, within the target?"
        attempt.expect(names(got), want, what="the messages", hint=hint)
        attempt.require(given == messages, "it changes the caller's list. Return a new one.")

    def letters(messages: Messages) -> int:
        return 7 + sum(len(m["content"]) for m in messages)

    chat = "s u1 a1 u2 a2-which-is-long u3 a3 u4"
    messages = [{"role": ROLES[name[0]], "content": name} for name in chat.split()]
    hint = "Messages differ in size, and a template adds tokens. Call `size` on the whole list."
    got = attempt(messages, letters, 35, 34)
    attempt.last_call = (
        f"{attempt.name}(messages, size, limit=35, target=34),\n"
        f"with the messages {chat}, where the size is 7 and one for each letter"
    )
    attempt.expect(names(got), "s u2 a2-which-is-long u3 a3 u4", what="the messages", hint=hint)
