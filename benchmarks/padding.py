"""What short rows pay for sharing a call with a long one: the two together, against each apart."""

from collections.abc import Callable

from tutorial_code import Trace, generate, generate_continuous

from .harness import Timed, print_race, race
from .workloads import Tokens, Work, ours, text_ids


def long_and_short(repeats: int) -> None:
    short = Work.of(10, [0] * 63).prompts
    for new in (1, 64):

        def whole_call(prompts: Tokens, new: int = new) -> float:
            generate(ours(), prompts, max_new_tokens=new, ignore_eos=True, trace=(trace := Trace()))
            return trace.total_seconds

        title = f"`generate`: 1 prompt of 2,000 tokens and 63 of 10, {new} new"
        compare(title, whole_call, [text_ids()[:2000]], short, repeats)

    def one_step(prompts: Tokens) -> float:
        model, trace = ours("distilbert/distilgpt2"), Trace()
        # One chunk takes all the prompts, so that every step has every row.
        generate_continuous(
            model, prompts, max_new_tokens=16, ignore_eos=True, prefill_chunk=2048, trace=trace
        )
        return trace.decode_seconds / trace.steps

    title = "Continuous batching on distilgpt2: a step of 1 row of 1,000 tokens and 15 of 10"
    compare(title, one_step, [text_ids()[:1000]], short[:15], repeats)


def compare(
    title: str, seconds: Callable[[Tokens], float], long: Tokens, short: Tokens, repeats: int
) -> None:
    contenders = {
        "apart": lambda work: Timed(seconds(work[0]) + seconds(work[1])),
        "together": lambda work: Timed(seconds(work[0] + work[1])),
    }
    print_race(title, race(contenders, (long, short), (short[:1], short[:2]), repeats))
