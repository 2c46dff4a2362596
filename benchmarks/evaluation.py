"""Multiple choice behind a few-shot start, against lm-evaluation-harness's `hf` backend."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib.util import find_spec
from typing import Any

from tutorial_code import Trace, score

from .harness import print_table, race
from .workloads import SMALL, ours, tokenizer

CAPITALS = {
    **{"Norway": "Oslo", "Peru": "Lima", "Kenya": "Nairobi", "Iceland": "Reykjavik"},
    **{"Malaysia": "Kuala Lumpur", "Argentina": "Buenos Aires", "Ethiopia": "Addis Ababa"},
    **{"Slovenia": "Ljubljana", "Mongolia": "Ulaanbaatar", "Canada": "Ottawa", "Japan": "Tokyo"},
    **{"Australia": "Canberra", "Uruguay": "Montevideo", "Nepal": "Kathmandu", "Egypt": "Cairo"},
    **{"Portugal": "Lisbon", "Ghana": "Accra", "Finland": "Helsinki", "Vietnam": "Hanoi"},
    **{"Morocco": "Rabat", "Cambodia": "Phnom Penh"},
}
SHOTS, CHOICES, BATCH_SIZES = 5, 4, (1, 4, 16, 64)
Pairs = list[tuple[str, str]]


def requests(*, lettered: bool) -> Pairs:
    """Choices that are scored as text, as in ARC, or listed and scored by letter, as in MMLU."""
    cities, questions = list(CAPITALS.values()), []
    for number, country in enumerate(CAPITALS):
        right = number % CHOICES
        choices = [cities[(number - right + n) % len(cities)] for n in range(CHOICES)]
        question = f"Question: Which city is the capital of {country}?\n"
        if lettered:
            question += "".join(f"{a}. {city}\n" for a, city in zip("ABCD", choices, strict=True))
            choices = list("ABCD")
        questions.append((question + "Answer:", choices, choices[right]))
    start = "".join(f"{question} {answer}\n\n" for question, _, answer in questions[:SHOTS])
    return [(start + q, f" {choice}") for q, choices, _ in questions[SHOTS:] for choice in choices]


def through_the_harness(model: Any, batch_size: int | None = None) -> Callable[[Pairs], Any]:
    from lm_eval.api.instance import Instance

    def run(pairs: Pairs) -> list[float]:
        if batch_size:
            model.batch_size_per_gpu = batch_size
        with redirect_stderr(io.StringIO()):  # its progress bars
            answers = model.loglikelihood([Instance("loglikelihood", {}, p, 0) for p in pairs])
        return [logprob for logprob, _ in answers]

    return run


def run_score(pairs: Pairs, trace: Trace | None = None) -> list[float]:
    prompts, choices = zip(*pairs, strict=True)
    scores = score(ours(), prompts, choices, tokenizer=tokenizer(), trace=trace)
    return [sum(each.logprobs) for each in scores]


def multiple_choice(repeats: int) -> None:
    if not find_spec("lm_eval"):
        print('\nmultiple_choice is left out, as it needs: pip install "lm-eval>=0.4.13"')
        return
    from lm_eval.models.huggingface import HFLM

    from tutorial_code.lm_harness import HarnessModel

    theirs = HFLM(SMALL, device="cpu", dtype="float32")
    contenders = {
        "`score`": run_score,
        "the harness, `HarnessModel`": through_the_harness(HarnessModel(ours(), tokenizer())),
        **{
            f"the harness, `hf`, batches of {n}": through_the_harness(theirs, n)
            for n in BATCH_SIZES
        },
    }
    for lettered in (False, True):
        pairs, trace = requests(lettered=lettered), Trace()
        results = race(contenders, pairs, pairs[:CHOICES], repeats)
        first, rows = results["`score`"], []
        for name, result in results.items():
            gap = max(abs(a - b) for a, b in zip(result.output, first.output, strict=True))
            rows.append([name, result, f"{result.median / first.median:.2f}", f"{gap:.0e}"])
        title = (
            f"{len(pairs) // CHOICES} questions with {CHOICES} choices after {SHOTS} examples, "
            f"scored by {'letter' if lettered else 'text'}"
        )
        print_table(title, ["Contender", "Median (range)", "Time ratio", "Largest gap"], rows)
        run_score(pairs, trace)
        total = trace.prefill_tokens + trace.tokens_shared
        print(f"\nOf these texts' {total:,} tokens, `score` computes {trace.prefill_tokens:,}.")
