"""What fewer bits cost: perplexity, and the distance from float32's next-token distributions."""

import math

import torch
import torch.nn.functional as F

from .harness import print_table
from .workloads import ours, text_ids

PIECES, LENGTH = 8, 512


@torch.no_grad()
def quality(repeats: int) -> None:
    """Nothing here is timed, so there is nothing to repeat."""
    pieces = torch.tensor(text_ids()[: PIECES * (LENGTH + 1)]).view(PIECES, -1)
    models = {"float32": ours(), "bfloat16": ours(dtype="bfloat16"), "int8": ours(quantize="int8")}
    sizes = {}
    for quantize in (None, "int8", "int4"):
        name = f"our kernels, {quantize or '16 bits'}"
        models[name] = ours(backend="numba", quantize=quantize)
        sizes[name] = f"{sum(part.nbytes for part in models[name].stored_weights()) / 1e6:.0f} MB"

    means = {name: torch.zeros(3) for name in models}
    for ids in pieces:
        for name, model in models.items():
            logits = model(ids[None, :-1], torch.arange(LENGTH)[None], keep=LENGTH)[0].float()
            logprobs = logits.log_softmax(-1)
            if name == "float32":
                exact = logprobs
            loss = F.nll_loss(logprobs, ids[1:])
            divergence = F.kl_div(logprobs, exact, reduction="batchmean", log_target=True)
            agreement = (logprobs.argmax(-1) == exact.argmax(-1)).float().mean()
            means[name] += torch.stack([loss, divergence, agreement]) / PIECES
    rows = [
        [
            name,
            sizes.get(name, ""),
            f"{math.exp(loss):.3f}",
            f"{math.exp(loss - means['float32'][0]) - 1:+.2%}",
            f"{abs(divergence):.4f}",
            f"{agreement:.1%}",
        ]
        for name, (loss, divergence, agreement) in means.items()
    ]
    header = ["Weights", "Size", "Perplexity", "Change", "KL divergence", "Same top token"]
    print_table(f"Quality on {PIECES * LENGTH:,} tokens", header, rows)
