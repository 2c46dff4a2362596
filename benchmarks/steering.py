"""Beams beside transformers', what a constraint costs, and a window far past the context."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any
from unittest import mock

import psutil

from tutorial_code import (
    Constraint,
    Sampling,
    Trace,
    chat_prompt,
    generate,
    generate_beams,
    stream,
)
from tutorial_code.engine import drafts

from .harness import Timed, print_race, print_table, race
from .workloads import Tokens, Work, ours, run_theirs, text_ids, theirs, tokenizer

BEAMS, WINDOW, SINKS, FAR, STEPS = 4, 512, 4, 20_000, 32
TEXT = {"type": "string", "maxLength": 60}
FIELDS = {"name": TEXT, "age": {"type": "integer"}, "city": TEXT, "occupation": TEXT}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
NAMES = ("Maria", "Tom", "Aisha", "Kenji", "Olga", "Peter", "Lucia", "Sam")


def our_beams(model: Any) -> Callable[[Work], Tokens]:
    def run(work: Work) -> Tokens:
        lengths: dict[str, Any] = {"max_new_tokens": work.lengths[0], "ignore_eos": True}
        best = generate_beams(model, work.prompts, num_beams=BEAMS, **lengths)
        return [done.token_ids for done in best]

    return run


def beams(repeats: int) -> None:
    contenders = {
        "ours": our_beams(ours()),
        "transformers": run_theirs(theirs(), num_beams=BEAMS),
        "transformers, static cache": run_theirs(
            theirs(), num_beams=BEAMS, cache_implementation="static"
        ),
    }
    for prompt_tokens in (32, 512):
        work = Work.of(prompt_tokens, [64])
        results = race(contenders, work, work.shortened(), repeats)
        print_race(f"{BEAMS} beams, a prompt of {prompt_tokens} tokens, 64 new", results)


def constraint(repeats: int) -> None:
    schema = Constraint.json_schema(SCHEMA)
    request = "Give the name, age, city and occupation as JSON: {} is a baker of 34 from Leeds."

    def run(prompts: Tokens, **options: Any) -> Timed:
        trace = Trace()
        generate(ours(), prompts, tokenizer=tokenizer(), trace=trace, **options)
        return Timed(trace.total_seconds - trace.prefill_seconds)

    def step_by_step(work: Work) -> Timed:
        with mock.patch.object(drafts, "MAX_FORCED", 0):
            return run(work.prompts, constraint=schema)

    contenders = {
        "free text": lambda work: run(work.prompts, max_new_tokens=work.lengths, ignore_eos=True),
        "JSON, a step for every token": step_by_step,
        "JSON, forced tokens fed together": lambda work: run(work.prompts, constraint=schema),
    }
    for rows in (1, len(NAMES)):
        prompts = [chat_prompt(tokenizer(), request.format(name)) for name in NAMES[:rows]]
        records = generate(ours(), prompts, tokenizer=tokenizer(), constraint=schema)
        work = Work(prompts, [len(done.token_ids) for done in records])
        title = f"A JSON Schema, batch of {rows}, {sum(work.lengths)} new tokens, prefill left out"
        print_race(title, race(contenders, work, work, 5 * repeats))


def window(repeats: int) -> None:
    def endless() -> Any:
        options: dict[str, Any] = {"window": WINDOW, "sinks": SINKS, "ignore_eos": True}
        options |= {"sampling": Sampling(top_p=0.9, seed=0), "max_new_tokens": 2 * FAR}
        return stream(ours(), text_ids()[: WINDOW + SINKS], tokenizer=tokenizer(), **options)

    def advance(events: Any, tokens: int) -> str:
        deque(islice(events, tokens), maxlen=0)
        return f"{psutil.Process().memory_info().rss / 2**20:,.0f} MiB"

    far = endless()
    memory = [advance(far, STEPS), advance(far, FAR - WINDOW - SINKS - STEPS)]
    near = endless()  # a second row, so that the two can take turns
    contenders = {
        "just after the window filled": lambda tokens: advance(near, tokens),
        f"at {FAR:,} tokens": lambda tokens: advance(far, tokens),
    }
    results = race(contenders, STEPS, 2, 3 * repeats)
    first = next(iter(results.values()))
    rows = [
        [name, result, f"{result.median / first.median:.2f}", held]
        for (name, result), held in zip(results.items(), memory, strict=True)
    ]
    header = ["When", f"{STEPS} tokens (range)", "Time ratio", "The process's memory"]
    print_table(f"A window of {WINDOW} with {SINKS} sinks", header, rows)
