"""`chat_prompt(max_tokens=...)`: which turns give way, and how seldom the cut moves."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutorial_code import chat_prompt

# One letter for the role, then the content, a "c" for a tool call, and a full stop.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + m.content.split('x')[-1] }}{{ 'c' if m.tool_calls }}."
    "{% endfor %}{{ 'a' if add_generation_prompt }}"
)
SYSTEM = [{"role": "system", "content": "mmmmmmmm"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}


def said(role, content):
    return {"role": role, "content": content}


def render(letters, messages, **options):
    return letters.decode(chat_prompt(letters, messages, chat_template=TEMPLATE, **options))


def turn(number, length, tool=None):
    """A turn whose question is found only here, with a tool's result in the role `tool`."""
    question = said("user", "".join("defghijklm"[int(digit)] for digit in f"{number:02}"))
    exchange = [CALL, said(tool, "r")] if tool else []
    return [question, *exchange, said("assistant", "b" * length)]


def test_a_chat_that_just_fits_is_left_whole(letters):
    messages = [*SYSTEM, *turn(0, 3), said("user", "q")]
    whole = render(letters, messages)
    size = len(chat_prompt(letters, messages, chat_template=TEMPLATE))
    assert render(letters, messages, max_tokens=size) == whole
    assert render(letters, messages, max_tokens=size - 1) == "smmmmmmmm.uq.a"
    assert len(messages) == 4


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([None, "tool", "user"])), max_size=20),
    st.integers(0, 60),
    st.integers(80, 200),
    st.sampled_from([[], SYSTEM]),
)
def test_whole_turns_go_and_at_most_half_the_room_is_given_up(letters, shapes, last, limit, system):
    turns = [turn(number, *shape) for number, shape in enumerate(shapes)]
    turns.append([said("user", "q" * last)])
    endings = [
        chat_prompt(letters, sum(turns[start:], system), chat_template=TEMPLATE)
        for start in range(len(turns))
    ]
    ids = chat_prompt(letters, sum(turns, system), chat_template=TEMPLATE, max_tokens=limit)
    most = next(len(ending) for ending in endings if len(ending) <= limit)
    assert ids in endings
    assert most - limit // 2 <= len(ids) <= most


@pytest.mark.parametrize("thought", ["", "y" * 90 + "x"])
def test_the_cut_moves_once_for_each_half_of_the_room(letters, thought):
    messages, prompts = list(SYSTEM), []
    for number in range(60):
        question, answer = turn(number, 4)  # 10 tokens, as the template leaves the thought out
        prompts.append(render(letters, [*messages, question], max_tokens=215))
        messages += [question, said("assistant", thought + answer["content"])]
    moves = [not new.startswith(old) for old, new in pairwise(prompts)]
    assert not any(moves[:19]) and sum(moves) == 4


def test_a_question_between_a_call_and_its_result_does_not_split_them(letters):
    exchange = [said("user", "q" * 30), CALL, said("tool", "r"), said("user", "w")]
    messages = [*exchange, said("tool", "r"), said("assistant", "b"), said("user", "z")]
    assert render(letters, messages, max_tokens=40) == "uz.a"


@pytest.mark.parametrize(
    "last",
    [[said("user", "q" * 30)], [said("user", "q" * 12), CALL, said("tool", "r" * 12)]],
    ids=["message", "tool exchange"],
)
def test_a_last_turn_that_cannot_fit_is_refused(letters, last):
    with pytest.raises(ValueError, match=r"last turn .* takes 4\d tokens.* max_tokens=40"):
        render(letters, [*SYSTEM, *turn(0, 3), *last], max_tokens=40)


@pytest.mark.parametrize("limit", [0, -1, 2.5, True, "9"])
def test_a_limit_that_is_no_count_is_refused(letters, limit):
    with pytest.raises((TypeError, ValueError), match="max_tokens must be"):
        render(letters, "q", max_tokens=limit)
