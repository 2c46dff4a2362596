"""From text and chats to ids: joins, special tokens, templates and a tokenizer's own output."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import Scripted
from tokenizers.processors import TemplateProcessing

from tutorial_code import chat_prompt, generate, generate_continuous, prefill, score

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": None, "tool_calls": TOOLS},
]


@pytest.fixture(scope="module")
def with_bos():
    tokenizer = tiny.letter_tokenizer()
    adds_bos = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tiny.BOS)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.content }}.{% endfor %}"
    return tokenizer


def prompt_ids(prompts, tokenizer=None, loop=generate):
    rows = loop(Scripted([5]), prompts, tokenizer=tokenizer, max_new_tokens=0)
    return [row.prompt_ids for row in rows]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", ["sky is blue", "a", ""])
@pytest.mark.parametrize("text", [".", " x.", "s", "\nb"])
def test_a_continuation_gets_no_space_of_its_own(with_bos, start, text):
    model, options = Scripted([5]), {"tokenizer": with_bos}
    ids, whole = with_bos.encode(start), with_bos.encode(start + text)
    prefix = prefill(model, start, **options)
    assert generate(model, text, prefix=prefix, **options)[0].prompt_ids == whole
    for prompt, more in ((start, {}), (ids, {}), ("", {"prefix": prefix})):
        assert ids + score(model, prompt, [text], **options, **more)[0].token_ids == whole


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text("the an.\n1é", min_size=1, max_size=60), st.lists(st.text("the a\n1", max_size=6)))
def test_a_pair_of_texts_is_scored_as_the_whole_text(gpt2, start, endings):
    tokenizer = gpt2[1]
    model = Scripted([5, 262, 11], vocab_size=len(tokenizer))
    scores = score(model, start, endings, tokenizer=tokenizer)
    for ending, got in zip(endings, scores, strict=True):
        whole, ids = tokenizer.encode(start + ending), tokenizer.encode(start)
        split = len(whole) - len(got.token_ids)
        assert (whole[:split], whole[split:]) == (ids[:split], got.token_ids)
        assert split == len(ids) or whole[split] != ids[split]


def test_a_token_that_spans_the_join_is_scored_after_what_is_left(gpt2):
    model, tokenizer = gpt2
    expected = score(model, "The answer:", [" Oslo", " (Rome)", " "], tokenizer=tokenizer)
    for more in ({}, {"prefix": prefill(model, "The", tokenizer=tokenizer)}):
        start = " answer: " if more else "The answer: "
        got = score(model, start, ["Oslo", "(Rome)"], tokenizer=tokenizer, **more)
        for one, other in zip(got, expected, strict=False):
            assert one.token_ids == other.token_ids
            assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)


def test_ids_that_the_caller_gave_are_kept_with_a_warning(with_bos):
    ids = with_bos.encode("a ")
    with pytest.warns(UserWarning, match="span the join"):
        [got] = score(Scripted([5]), ids, ["b"], tokenizer=with_bos)
    assert with_bos.decode(ids + got.token_ids, skip_special_tokens=True) == "a b"


@pytest.mark.parametrize("space", ["", " "])
def test_templated_text_gets_one_bos(with_bos, space):
    text = with_bos.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    templated, plain, later = prompt_ids([space + text, "hi", "a<s>"], with_bos)
    assert [ids.count(tiny.BOS) for ids in (templated, plain, later)] == [1, 1, 2]
    assert space or templated == chat_prompt(with_bos, "hi")


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"documents": [{"text": "a"}]}])
def test_what_a_template_ignores_is_named(with_bos, options):
    with pytest.raises(ValueError, match=f"would drop the {next(iter(options))}"):
        chat_prompt(with_bos, "a", **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", "acb"),
        ("{{ m.content + '.' }}", "a..cb"),
        ("{{ m.content if m.content is string else 'n' }}", "ancb"),
    ],
)
def test_a_tool_call_with_no_content(letters, content, expected):
    calls = "{{ 'c' if m.tool_calls }}{% endfor %}{{ 'b' if tools }}"
    template = "{% for m in messages %}" + content + calls
    assert (
        letters.decode(chat_prompt(letters, CALL, chat_template=template, tools=TOOLS)) == expected
    )


def test_a_tool_call_that_the_template_drops_is_named(with_bos):
    with pytest.raises(ValueError, match="would drop the tool_calls of message 1"):
        chat_prompt(with_bos, CALL)


@pytest.mark.parametrize("loop", [generate, generate_continuous])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True},
        {"padding": True, "return_tensors": "pt", "padding_side": "left"},
        {"padding": True, "return_tensors": "np"},
    ],
    ids=str,
)
def test_a_tokenizers_output_is_taken_with_its_mask(with_bos, options, loop):
    for texts in (["a", "b c d"], "b c"):
        assert prompt_ids(with_bos(texts, **options), loop=loop) == prompt_ids(texts, with_bos)


def test_other_inputs_beside_the_ids_are_refused():
    with pytest.raises(TypeError, match="pixel_values"):
        prompt_ids({"input_ids": [[5]], "pixel_values": [0]})


def test_an_empty_column_has_no_prompts_and_empty_ids_are_one(letters):
    for dtype in (str, object, float):
        assert prompt_ids(np.array([], dtype=dtype)) == []
    assert prompt_ids(np.array([], dtype=int)) == prompt_ids(torch.tensor([])) == [[tiny.BOS]]
    assert prompt_ids(np.array(["a"])[0], letters) == prompt_ids("a", letters)


def test_text_that_gives_no_tokens_or_could_never_fit_is_refused():
    class Empty:
        def encode(self, text, add_special_tokens, **_):
            assert len(text) < 10**6
            return [tiny.BOS] * add_special_tokens

    with pytest.raises(ValueError, match=r"prompt 0 .*gives no tokens"):
        prefill(Scripted([5]), "Hello", tokenizer=Empty())
    with pytest.raises(ValueError, match=r"prompt 1 has 2,000,000 characters.* is 1,000,000"):
        prefill(Scripted([5]), [[5], "a" * 2_000_000], tokenizer=Empty())
