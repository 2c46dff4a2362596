import pytest
import torch

from tutorial_code import grade
from tutorial_code.tools.grading import normalise


def test_a_record_for_each_row(letters):
    a, b, stop = letters.convert_tokens_to_ids(["▁a", "▁b", "."])
    rows = [[a, b, 2, 0], [b, a, a, a], [b, 0, 0, 0], [a, stop, b, b]]
    sequences = torch.tensor([[0, 2, *row] for row in rows])  # an EOS in the prompt ends nothing
    answers = ["B", ["a"], ["x", "b"], "b"]
    options = {"answers": answers, "answer_prefix": "A", "stop_ids": [stop]}
    grades = grade(sequences, letters, prompt_length=2, **options)
    assert [g.token_ids for g in grades] == rows
    assert [g.visible_ids for g in grades] == [[a, b, 2], rows[1], [b], [a, stop]]
    assert [g.text for g in grades] == ["a b", "b a a a", "b", "a"]
    assert [g.normalised for g in grades] == ["b", "b a a a", "b", ""]
    assert [g.stop_step for g in grades] == [3, None, 1, 2]
    assert [g.correct for g in grades] == [True, False, True, False]
    assert grade(rows, letters, prompt_length=0)[0].correct is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' The  answer is: "Paris".\n', "paris"),
        ("the answer isn't known", "the answer isn't known"),
        ("-3.5", "-3.5"),
        (".5", ".5"),
    ],
)
def test_normalise(text, expected):
    assert normalise(text, "The answer is") == expected


def test_mismatched_arguments(letters):
    with pytest.raises(ValueError, match="each of the 2 rows"):
        grade([[3], [4]], letters, prompt_length=0, answers="ab")
    with pytest.raises(ValueError, match="prompt_length=2"):
        grade([[3]], letters, prompt_length=2)
