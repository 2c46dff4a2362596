"""Checks for chapter 15."""

import numpy as np
import torch

from tutorial_code.kernels.lanes import LANES
from tutorial_code.kernels.weights import GROUP, pack_nibbles, to_panels

from .checking import Attempt, Checks
from .compiled import compile_safely, require_written

check = Checks()


def _three(attempt: Attempt, groups: torch.Tensor, bits: int) -> list[torch.Tensor]:
    result = attempt(given := groups.clone(), bits)
    attempt.require(torch.equal(given, groups), "Leave `groups` unchanged: it is the model's own.")
    is_three = isinstance(result, tuple | list) and len(result) == 3
    attempt.require(
        is_three and all(map(torch.is_tensor, result)),
        "Return three tensors: codes, scale, minimum.",
    )
    return [part.float() for part in result]


@check.exercise
def quantise(attempt: Attempt) -> None:
    codes, scale, minimum = _three(attempt, torch.tensor([[1.0, 2.8, 5.4, 7.0]]), 2)
    keep = "Return codes, scale and minimum, in that order. Both of the last two are [..., 1]."
    attempt.expect(minimum, torch.tensor([[1.0]]), what="minimum", hint=keep)
    attempt.expect(
        scale,
        torch.tensor([[2.0]]),
        what="scale",
        slips={"Four levels have three gaps between them.": torch.tensor([[1.5]])},
        hint=f"The grid has 2**bits levels, from the lowest weight to the highest. {keep}",
    )
    attempt.expect(
        codes,
        torch.tensor([[0.0, 1, 2, 3]]),
        what="codes",
        slips={
            "Round to the nearest level, not down.": torch.tensor([[0.0, 0, 2, 3]]),
            "A code is a whole number. Round it.": torch.tensor([[0, 0.9, 2.2, 3]]),
        },
        hint="A code is (weight - minimum) / scale, rounded.",
    )

    groups = torch.tensor([[[0.0, 1.2, 7.0], [-50.0, 19.0, 20.0]]])
    codes, scale, minimum = _three(attempt, groups, 3)
    each = "Each group lies along the last dimension, and has a grid of its own."
    attempt.expect(minimum, torch.tensor([[[0.0], [-50.0]]]), what="minimum", hint=each)
    attempt.expect(
        scale, torch.tensor([[[1.0], [10.0]]]), what="scale", hint=f"{each} It has 2**bits levels."
    )
    attempt.expect(codes, torch.tensor([[[0.0, 1, 7], [0, 7, 7]]]), what="codes", hint=each)

    codes, *_ = _three(attempt, torch.tensor([[0.0, 0.0006, 0.001]]), 8)
    small = "Real weights are small. A floor under the scale must be far smaller, such as 1e-30."
    attempt.expect(
        codes,
        torch.tensor([[0.0, 153, 255]]),
        what="codes",
        hint=small,
        slips={"int8 ends at 127. Use uint8, or floats.": torch.tensor([[0.0, -103, -1]])},
    )

    codes, scale, minimum = _three(attempt, torch.full((1, 3), 2.0), 4)
    zero = "This group's scale is 0, and 0 / 0 is NaN. Keep the scale above 0."
    attempt.expect(
        codes * scale + minimum, torch.full((1, 3), 2.0), what="codes * scale + minimum", hint=zero
    )


@check.exercise
def pair_up(attempt: Attempt) -> None:
    for codes in (torch.tensor([[3.0, 10, 15, 15]]), torch.randint(16, (3, 6)).float()):
        packed = attempt(given := codes.clone())
        attempt.require(torch.equal(given, codes), "it changes `codes`, which we still need.")
        is_bytes = getattr(packed, "dtype", None) == torch.uint8
        attempt.require(is_bytes, "Return a tensor of torch.uint8, or nothing is saved.")
        swapped = pack_nibbles(codes.unflatten(1, (-1, 2)).flip(-1).flatten(1))
        halves = pack_nibbles(torch.stack(codes.chunk(2, 1), -1).flatten(1))
        attempt.expect(
            packed,
            pack_nibbles(codes),
            slips={
                "The even input goes in the lower four bits, and the odd one above it.": swapped,
                "A byte holds two neighbours: inputs 0 and 1, then 2 and 3.": halves,
            },
            hint="A byte is its even input's code, plus 16 times the next input's code.",
        )


# Panels, groups, whether scales and minimums count, and a hint. Each case adds one thing to the
# last, so that the first to fail names the slip.
_PRODUCTS = [
    (1, 1, False, False, "Scales are 1, minimums 0. Input k is in half k % 2 of byte k // 2."),
    (1, 1, True, False, "The codes are right. Multiply their sum by the 16 scales, from `load`."),
    (1, 1, True, True, "Codes and scales are right. Add the 16 minimums times the sum of x."),
    (1, 3, True, True, "One group is right. Does each start its sums at 0, and add to the result?"),
    (
        3,
        2,
        True,
        True,
        "One panel is right. Does each start at 0, with its own scales and minimums?",
    ),
]


@check.exercise
def quantised_product(attempt: Attempt) -> None:
    compile_safely(attempt)
    name = attempt.last_call
    for P, groups, has_scale, has_minimum, hint in _PRODUCTS:
        M, K = P * LANES, groups * GROUP
        x, codes = torch.randint(-4, 5, (K,)).float(), torch.randint(16, (M, groups, GROUP))
        scale = torch.randint(1, 9, (M, groups)) / 4 if has_scale else torch.ones(M, groups)
        minimum = torch.randint(-8, 0, (M, groups)) / 2 if has_minimum else torch.zeros(M, groups)
        weight = (codes * scale[..., None] + minimum[..., None]).flatten(1)
        stored = [
            to_panels(part).numpy() for part in (pack_nibbles(codes.flatten(1)), scale, minimum)
        ]
        y = np.full(M, 7777.0, np.float32)
        try:
            attempt(x.numpy().copy(), *stored, y)
        finally:
            attempt.last_call = f"{name}(x [{K}], codes {list(stored[0].shape)}, ..., y [{M}])"
        require_written(attempt, y, 7777.0)
        slips = {"y may hold anything at the start. Begin each sum at 0.": weight @ x + 7777}
        attempt.expect(torch.from_numpy(y), weight @ x, what="y", hint=hint, slips=slips)
