import pytest
import torch

from tutorial_code import check_batch_invariance, generate
from tutorial_code.padding import pad_left

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12]]


def test_it_passes_our_loop_and_catches_a_dropped_mask(tiny_model):
    def right(prompts):
        return generate(tiny_model("gpt2"), prompts, max_new_tokens=6)

    assert check_batch_invariance(right, PROMPTS)
    report = check_batch_invariance(lambda prompts: right(pad_left(prompts)[0]), PROMPTS)
    assert not report
    assert [row.first_difference is None for row in report.rows] == [False, True]


def test_it_names_the_first_difference_and_ignores_fill(letters):
    def canned(prompts):
        if len(prompts) == 1:
            return [[3, 4]]
        return torch.tensor([[3, 4, 0], [3, 5, 0], [3, 4, 6]])

    report = check_batch_invariance(canned, ["x", "y", "z"], tokenizer=letters, pad_id=0)
    assert str(report).splitlines() == [
        "row 0: the same 2 tokens",
        "row 1: differs at token 1: 'b' alone, 'c' in the batch",
        "row 2: differs at token 2: the end alone, 'd' in the batch",
    ]


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(ValueError, match="two or more"):
        check_batch_invariance(list, [[5]])
    with pytest.raises(ValueError, match="1 rows for 2"):
        check_batch_invariance(lambda prompts: [[5]], PROMPTS)
