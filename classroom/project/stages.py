"""The six stages. Each asks only for what its chapter adds, so an unfinished file gets some way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from . import inputs
from .answer import Answer, Rows
from .checkpoints import DEEP, SMALL, UNTIED
from .failure import ATTENTION, CACHE, LOOP, MODEL, PADDING, SAMPLING, SHRINKING
from .greedy import Greedy, compare_ids
from .reference import right_logits, were_computed
from .sampling import check_sampling
from .slips import known_slip
from .smollm2 import check_smollm2


@dataclass(frozen=True)
class Stage:
    name: str
    chapter: str
    # Raises a Failure, or returns any text that the reader has earned.
    check: Callable[[Answer], str | None] = field(repr=False)


def check_logits(answer: Answer) -> None:
    # One new token, which needs neither a cache nor a loop.
    for checkpoint in (SMALL, UNTIED, DEEP):
        answer.load(checkpoint)
        for prompt in inputs.FOR_LOGITS:
            call = Greedy(answer, [prompt], 1)
            if call.wrong:
                hint, chapter = explain_logits(call)
                raise answer.fail(call.wrong[0].sentence, hint, chapter=chapter)


def explain_logits(call: Greedy) -> tuple[str, str]:
    answer, prompt, seen = call.answer, call.prompts[0], call.work.logits
    if seen[0].dtype in (torch.bfloat16, torch.float16):
        return "Your logits have 16 bits. Convert the weights to float32 as you load them.", MODEL
    if call.saw_nan():
        return "Your logits hold NaN. Softmax gives that if a query may see no key.", ATTENTION
    if were_computed(right_logits(answer.folder, prompt, [0])[0], seen):
        return "Your logits are right. Pick the id with the highest one at the last position.", LOOP
    if slip := known_slip(answer.folder, prompt, seen):
        return slip
    if answer.checkpoint == DEEP:
        return (
            "Checkpoints with 2 layers were right, so check which weights each layer gets. The "
            'name "model.layers.10" starts with "model.layers.1", and sorts before '
            '"model.layers.2".',
            MODEL,
        )
    if answer.checkpoint == UNTIED:
        return "The first checkpoint was right, so read each of these from config.json.", MODEL
    if len(prompt) > 1:
        return (
            "A prompt of one token was right, so look at how tokens meet: the queries and keys, "
            "RoPE (which is in primer 2, and leaves the values alone), the causal mask, and how "
            "the heads are split and joined.",
            ATTENTION,
        )
    return (
        "With a single token, RoPE and the attention scores make no difference. So look at the "
        "rest: the two norms in each layer and the one at the end, v_proj and o_proj, the MLP, "
        "and the two additions to x.",
        MODEL,
    )


def check_cache(answer: Answer) -> None:
    for checkpoint, prompt, length in [
        (SMALL, inputs.FOR_CACHE, 16),
        (UNTIED, inputs.FOR_LOGITS[0], 6),
    ]:
        answer.load(checkpoint)
        call = Greedy(answer, [prompt], length)
        for _, step, sentence in call.wrong:
            hint = (
                "The first token is right, so look at the decode steps. The newest token goes in "
                "next, its position is the number of tokens before it, and it sees itself and "
                "all the keys in its own layer's cache."
                if step
                else "The first token should not depend on how many are asked for. Check that "
                "no query sees the cache's empty slots."
            )
            raise answer.fail(sentence, hint)
        call.expect_no_waste()


def check_padding(answer: Answer) -> None:
    answer.load(SMALL)
    call = Greedy(answer, inputs.RAGGED, 10)
    if call.wrong:
        raise answer.fail(call.wrong[0].sentence, explain_padding(call))
    call.expect_no_waste()
    for difference in Greedy(answer, inputs.LIKE_PADS, 3).wrong:
        raise answer.fail(
            difference.sentence,
            "These prompts hold ids that are often used for pads. Any id can be a real token, so "
            "build the mask from the prompts' lengths.",
        )
    compare_seeded(
        answer,
        sampled_alone(answer),
        "Each row needs a generator of its own, started from its own seed, and what it draws "
        "must not depend on the other rows.",
        chapter=SAMPLING,
    )


def explain_padding(call: Greedy) -> str:
    longest = max(map(len, call.prompts))
    if any(len(call.prompts[row]) == longest for row, _, _ in call.wrong):
        return (
            "Even the longest row, which has no pads, is wrong. Check that the rows keep their "
            "order and never mix, as they can in a reshape or in the cache."
        )
    start = "Only rows with pads are wrong"
    if call.saw_nan():
        return (
            f"{start}, and there is NaN in your logits. Softmax gives that for a pad that may see "
            "no key, so let each pad see something. A cache from torch.empty can hold NaN too, so "
            "start it from zeros."
        )
    if all(step > 0 for _, step, _ in call.wrong):
        return (
            f"{start}, and only after their first token. In a decode step the pads must still be "
            "masked, and each row goes on from its own position."
        )
    return (
        f"{start}. No real token may see a pad, positions count only real tokens, and the first "
        "new token comes from the logits at the row's last real token."
    )


def sampled_alone(answer: Answer) -> Rows:
    """What the reader's own sampler gives each row by itself."""
    pairs = zip(inputs.RAGGED, inputs.SEEDS, strict=True)
    return [answer.generate([row], 10, **inputs.SAMPLED, seeds=[seed])[0] for row, seed in pairs]


def compare_seeded(answer: Answer, expected: Rows, hint: str, chapter: str, **options: Any) -> None:
    got = answer.generate(inputs.RAGGED, 10, **options, **inputs.SAMPLED, seeds=inputs.SEEDS)
    for difference in compare_ids(expected, got):
        raise answer.fail(
            "Each row should get the ids that your generate gives it alone, with the same seed.",
            difference.sentence,
            hint,
            chapter=chapter,
        )


def check_shrinking(answer: Answer) -> None:
    answer.load(SMALL)
    stop_ids = inputs.STOP_IDS
    # In the second batch every row stops early, so the loop has to end before its limit.
    for prompts in (inputs.STOPPING, inputs.STOPPING[:2]):
        call = Greedy(answer, prompts, 16, stop_ids=stop_ids)
        for row, _, sentence in call.wrong:
            hint = explain_stopping(call.expected[row], call.got[row], stop_ids)
            raise answer.fail(sentence, hint)
        call.expect_no_waste()

    # Row 0 stops at once, so that every other row changes its place.
    alone = sampled_alone(answer)
    stop_ids = sorted({alone[0][0], alone[2][4]})
    ends = [next((n + 1 for n, t in enumerate(new) if t in stop_ids), None) for new in alone]
    compare_seeded(
        answer,
        [new[:end] for new, end in zip(alone, ends, strict=True)],
        "A generator belongs to a row, not to a place. It has to follow its row when others leave.",
        chapter=SHRINKING,
        stop_ids=stop_ids,
    )


def explain_stopping(expected: list[int], got: list[int], stop_ids: list[int]) -> str:
    if got == expected[:-1] and expected[-1] in stop_ids:
        return "The stop id that ends a row belongs to its answer."
    if got[: len(expected)] == expected and len(got) > len(expected):
        return "A row ends at the first of any of the stop ids, even if that is its first token."
    if got == expected[: len(got)] and got != expected:
        return "A row ends only at a stop id among its own new ids, not its prompt's or another's."
    return (
        "When a row leaves, the others change their places. Their keys, values, masks and "
        "positions have to move with them, and each new id has to go to its row, not its place."
    )


STAGES = (
    Stage("the model's logits", MODEL, check_logits),
    Stage("the cache", CACHE, check_cache),
    Stage("sampling", SAMPLING, check_sampling),
    Stage("padded batches", PADDING, check_padding),
    Stage("shrinking", SHRINKING, check_shrinking),
    Stage("SmolLM2", MODEL, check_smollm2),
)
