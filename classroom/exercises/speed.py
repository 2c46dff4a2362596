"""Checks for chapter 7."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .checking import Attempt, Checks

check = Checks()


@check.exercise
def least_seconds(attempt: Attempt) -> None:
    model = {"weights": 100, "bytes_each": 4}
    machine = {"bandwidth": 100, "rate": 200}
    attempt.expect(
        attempt(**model, tokens=1, **machine, overhead=0),
        4.0,
        slips={
            "Reading and arithmetic happen at the same time, so take the larger.": 5.0,
            "Each weight takes bytes_each bytes to read, and the slower part sets the time.": 1.0,
        },
    )
    attempt.expect(
        attempt(**model, tokens=10, **machine, overhead=0),
        10.0,
        slips={
            "Each weight costs two FLOPs for a token: a multiplication and an addition.": 5.0,
            "Only the reading depends on bytes_each, and only the arithmetic on the tokens.": 40.0,
            "The arithmetic grows with the tokens.": 4.0,
        },
    )
    attempt.expect(
        attempt(**model, tokens=3, **machine, overhead=0.5),
        4.5,
        slips={
            "The overhead comes on top of the rest.": 4.0,
            "The overhead is paid once for the call, and not for each token.": 5.5,
        },
    )
    attempt.expect(
        attempt(weights=30, bytes_each=0.5, tokens=1, bandwidth=4, rate=80, overhead=2), 5.75
    )
    attempt.expect(
        attempt(weights=30, bytes_each=0.5, tokens=7, bandwidth=4, rate=80, overhead=2), 7.25
    )


class _Stacks(TorchFunctionMode):
    """Notes the two stacks of each `bmm`."""

    def __init__(self) -> None:
        self.seen: list[list[torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in (*args, *(kwargs or {}).values()) if torch.is_tensor(each)]
        if getattr(func, "__name__", "") in ("bmm", "matmul") and {t.ndim for t in tensors} == {3}:
            self.seen.append(tensors)
        return func(*args, **kwargs or {})


@check.exercise
def product_in_parts(attempt: Attempt) -> None:
    for N, M, K, parts in ((2, 4, 3, 2), (1, 6, 2, 3), (3, 2, 4, 1)):
        x, weight = torch.arange(1.0, N * K + 1).view(N, K), torch.randint(4, (M, K)).float()
        with _Stacks() as stacks:
            result = attempt(x, weight, parts)
        by_output = weight @ x.T
        attempt.expect(
            result,
            x @ weight.T,
            slips={
                "That is [M, N]. Transpose it.": by_output,
                "`view` and `reshape` keep the numbers' order. Transpose.": by_output.view(N, M),
            },
            hint="To swap two dimensions, transpose. `view` and `reshape` would mix them up.",
        )
        attempt.require(
            len(stacks.seen) == 1 and len(stacks.seen[0][0]) == parts,
            f"The result is right, but it should come from one torch.bmm, of stacks of {parts}.",
        )
        attempt.require(
            any(stack.numel() == weight.numel() for stack in stacks.seen[0]),
            "The result is right, but each part should get only its own share of the weight.",
        )
        attempt.require(
            any(stack.data_ptr() == weight.data_ptr() for stack in stacks.seen[0]),
            "The result is right, but the weight was copied. Use `view`.",
        )


@check.exercise
def best_speed(attempt: Attempt) -> None:
    sizes = {"weight_bytes": 100, "token_bytes": 5, "bandwidth": 1000}
    attempt.expect(
        attempt(**sizes, context=0, rows=1),
        10.0,
        slips={"That is the time of a step. Return tokens a second.": 0.1},
    )
    attempt.expect(
        attempt(**sizes, context=20, rows=1),
        5.0,
        slips={"The step also reads the keys and values of every token in the context.": 10.0},
    )
    attempt.expect(
        attempt(**sizes, context=20, rows=4),
        8.0,
        slips={
            "The rows share the weights, but each has a cache of its own.": 20.0,
            "The weights are read once for all the rows.": 5.0,
            "That is steps a second. Each step makes a token for every row.": 2.0,
        },
    )
    attempt.expect(
        attempt(**sizes, context=12, rows=1),
        6.25,
        hint="Count just the `context` tokens, and do not round.",
    )


def _layer(weight: list[list[float]], bias: list[float] | None) -> nn.Linear:
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight = nn.Parameter(torch.tensor(weight))
    layer.register_parameter("bias", None if bias is None else nn.Parameter(torch.tensor(bias)))
    return layer


@check.exercise
def stack_linears(attempt: Attempt) -> None:
    x = torch.tensor([1.0, 10.0])
    for first, second in (([100.0, 200.0], [300.0]), (None, [300.0]), (None, None)):
        layers = [_layer([[1.0, 2.0], [3.0, 4.0]], first), _layer([[5.0, 6.0]], second)]
        expected = torch.cat([layer(x) for layer in layers]).detach()
        result = attempt(layers)
        attempt.require(isinstance(result, nn.Linear), "Return a single nn.Linear.")
        attempt.expect(
            result(x).detach(),
            expected,
            what="its output for the input [1, 10]",
            slips={"The biases were left out.": torch.tensor([21.0, 43.0, 65.0])},
            hint="Stack weights and biases along dimension 0. A new layer has random ones.",
        )
        sizes = result.in_features, result.out_features
        attempt.expect(sizes, (2, 3), what="its (in_features, out_features)")
        attempt.require(
            [len(layer.weight) for layer in layers] == [2, 1],
            "it changes the layers that it was given. Make a new nn.Linear.",
        )
