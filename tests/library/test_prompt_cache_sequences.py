"""Whatever happens to a `PromptCache`, it stays within its size and changes no result."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import islice

import peft
import pytest
import tiny
import torch
from tiny import assert_same

from tutorial_code import (
    PromptCache,
    Sampling,
    Trace,
    generate,
    generate_continuous,
    score,
    stream,
    stream_continuous,
)

# Where Ctrl-C may land: the loops, the caches, and the layers of a model.
INTERRUPTIBLE = {
    *("api", "engine", "scheduler", "pages", "runner", "kv_cache", "request", "sampler"),
    *("scoring", "connector", "prompt_cache", "llama", "modeling_llama"),
}


@contextmanager
def interrupted(line, modules=INTERRUPTIBLE):
    """Raise KeyboardInterrupt before the block's nth line. Yields the list of the lines run."""
    lines = []

    def on_line(frame, event, _):
        if event == "line":
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) == line:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        module = frame.f_globals.get("__name__", "").rpartition(".")[2]
        return on_line if module in modules else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield lines
    except KeyboardInterrupt:
        assert len(lines) == line
    finally:
        sys.settrace(before)


class User:
    """Makes random calls, whose prompts often go on from a part of an earlier text."""

    def __init__(self, model, cache, seed):
        self.model, self.cache, self.random = model, cache, random.Random(seed)
        self.texts, self.streams, self.spared = [[3]], [], 0

    def request(self):
        pick, prompts = self.random, []
        for _ in range(pick.randint(1, 3)):
            text = pick.choice(self.texts[-6:])
            start = text[: pick.choice([30, pick.randint(1, 30)])]
            prompts.append(start + pick.choices([3, 4, 5], k=pick.randint(0, 6)))
        return prompts, {
            "max_new_tokens": [pick.randint(0, 6) for _ in prompts],
            "sampling": pick.choice([None, Sampling(seed=pick.randrange(99))]),
            "n": pick.choice([1, 1, 2]),
            "prefill_chunk": pick.choice([3, 512]),
        }

    def run(self, dense, paged, prompts, options):
        pick = self.random
        if pick.random() < 0.5:
            loop, how = dense, {"shrink": pick.random() < 0.8}
        else:
            loop, how = paged, {"page_size": pick.randint(1, 6), "max_batch": pick.randint(1, 4)}
            how["cache_tokens"] = pick.choice([None, 44])
        return loop(self.model, prompts, prompt_cache=self.cache, **options, **how)

    def call(self):
        prompts, options = self.request()
        rows = self.run(generate, generate_continuous, prompts, options)
        assert_same(rows, generate(self.model, prompts, **options))
        self.texts += [row.prompt_ids + row.token_ids for row in rows]

    def revisit(self):
        """Read each of the latest texts back, so that a wrong key in any of them shows."""
        prompts, options = [[*text, 6] for text in self.texts[-6:]], {"max_new_tokens": 1}
        rows = generate(
            self.model, prompts, prompt_cache=self.cache, trace=(t := Trace()), **options
        )
        assert_same(rows, generate(self.model, prompts, **options))
        self.spared += t.tokens_shared

    def score(self):
        prompts, _ = self.request()
        targets = [self.random.choices([3, 4, 5], k=3) for _ in prompts]
        scores = score(self.model, prompts, targets, prompt_cache=self.cache)
        for got, expected in zip(scores, score(self.model, prompts, targets), strict=True):
            assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        self.texts += [ids + target for ids, target in zip(prompts, targets, strict=True)]

    def interrupt(self):
        prompts, options = self.request()
        self.texts += [r.prompt_ids + r.token_ids for r in generate(self.model, prompts, **options)]
        with interrupted(self.random.randint(1, 4000)):
            self.run(generate, generate_continuous, prompts, options)

    def open_a_stream(self, **fixed):
        prompts, options = self.request()
        options |= fixed
        texts = [list(ids) for ids in prompts for _ in range(options["n"])]
        self.streams.append((self.run(stream, stream_continuous, prompts, options), texts))
        self.read_a_stream()

    def read_a_stream(self):
        for events, texts in self.streams[-1:]:
            for event in islice(events, self.random.randint(1, 6)):
                texts[event.row] += [] if event.token_id is None else [event.token_id]
            self.texts += texts

    def abandon_a_stream(self):
        if self.streams:
            events, texts = self.streams.pop(self.random.randrange(len(self.streams)))
            self.texts += texts
            if self.random.random() < 0.5:  # or else it is left to the garbage collector
                events.close()

    def act(self):
        actions = [self.call, self.score, self.interrupt, self.interrupt]
        actions += [self.open_a_stream, self.read_a_stream, self.abandon_a_stream]
        for action in (self.random.choice(actions), self.revisit):
            action()
            self.cache.check_integrity()
            assert self.cache.nbytes <= self.cache.cache_tokens * 256  # bytes for each token


def two_adapters():
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.hf_model(), config, adapter_name="one")
    model.add_adapter("two", config)
    return model


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.extra) for n in range(1, 6))]
)
def test_random_calls_on_a_model_that_changes(seed):
    model = two_adapters()
    user = User(model, PromptCache([15, 60, 500][seed % 3]), seed)
    weight = model.get_base_model().model.embed_tokens.weight

    def for_a_part_of_a_stream():
        user.open_a_stream(max_new_tokens=8)
        with model.disable_adapter():
            user.read_a_stream()
        user.read_a_stream()
        user.streams.pop()[0].close()
        user.revisit()

    changes = [
        for_a_part_of_a_stream,
        for_a_part_of_a_stream,
        lambda: model.set_adapter("one"),
        lambda: model.set_adapter("two"),
        lambda: weight.data.neg_(),
        lambda: weight.detach().add_(0.05),
        user.cache.clear,
    ]
    for _ in range(40):
        if user.random.random() < 0.25:
            user.random.choice(changes)()
        with model.disable_adapter() if user.random.random() < 0.1 else nullcontext():
            user.act()
    assert user.spared > 400  # or the cache has hardly been put to the test


@pytest.mark.extra
@pytest.mark.parametrize("models", [["llama", "llama"], ["llama", "llama-yarn"]])
@pytest.mark.parametrize("size", [40, 500])
def test_two_threads_share_one_cache(tiny_model, models, size):
    cache, interval = PromptCache(size), sys.getswitchinterval()
    users = [User(tiny_model(family), cache, seed) for seed, family in enumerate(models)]
    users[1].texts = users[0].texts
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda user: [user.act() for _ in range(30)], users))
    finally:
        sys.setswitchinterval(interval)
    for user in users:
        user.revisit()
        user.revisit()
        assert user.spared > 0


@pytest.mark.extra
@pytest.mark.parametrize(
    ("loop", "modules"),
    [
        (generate, {"api", "kv_cache", "connector", "prompt_cache"}),
        (generate_continuous, {"engine", "scheduler", "pages"}),
    ],
)
def test_ctrl_c_at_each_line_of_a_call(tiny_model, loop, modules):
    """Rows end at different steps, so the interrupt also lands where pages are copied and freed."""
    model, prompts = tiny_model(), [[3, 4, 5, 6, 7, 8], [3, 4, 5, 6, 9, 9, 9], [7, 7]]
    options = {"max_new_tokens": [1, 3, 3], "n": 2, "sampling": Sampling(seed=0)}
    if loop is generate_continuous:
        options["page_size"] = 3
    texts = [[*row.prompt_ids, *row.token_ids, 6] for row in loop(model, prompts, **options)]
    expected = generate(model, texts, max_new_tokens=1)

    def run(line):
        generate(model, [3, 4, 5], max_new_tokens=1, prompt_cache=(cache := PromptCache()))
        with interrupted(line, modules) as lines:
            loop(model, prompts, prompt_cache=cache, **options)
        cache.check_integrity()
        assert_same(generate(model, texts, max_new_tokens=1, prompt_cache=cache), expected)
        return lines

    last_visits = {place: number for number, place in enumerate(run(None), start=1)}
    assert len(last_visits) > 100
    for line in last_visits.values():
        run(line)
