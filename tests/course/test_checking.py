import math

import pytest
import torch

from classroom.exercises import Checks

check = Checks()


@check.exercise
def double(attempt):
    x = torch.tensor([1.0, 3.0])
    attempt.expect(attempt(x.clone(), by=2), 2 * x, hint="Multiply.", slips={"You added.": x + 2})


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda x, by: x.add_(by), "You added."),
        (lambda x, by: x, "should be tensor([2., 6.])\n  but it is tensor([1., 3.])\n  Multiply."),
        (lambda x, by: by * x[None], "The shape should be [2], not [1, 2]."),
        (lambda x, by: x * math.nan, "nan"),
        (lambda x, by: None, "`return`"),
        (lambda x, by: x[5], "IndexError"),
    ],
)
def test_a_report_names_the_input_and_the_fault(answer, said):
    verdict = check.verdict("double", answer)
    assert verdict.status == "wrong"
    assert "For double(tensor([1., 3.]), by=2)" in verdict.message
    assert said in verdict.message


@pytest.mark.parametrize(
    ("got", "want", "status"),
    [
        ((1, [torch.tensor(2)]), [1, (2,)], "right"),
        ({"a": 0.30001}, {"a": 0.3}, "right"),
        (torch.tensor([-math.inf]), torch.tensor([-math.inf]), "right"),
        ([1, 2], [1, 2, 3], "wrong"),
        ({"a": 1, "b": 2}, {"a": 1}, "wrong"),
        (0.31, 0.3, "wrong"),
        (torch.tensor([1, 1]), 1, "wrong"),
        (torch.tensor([1, 0]), torch.tensor([True, False]), "wrong"),
        (torch.tensor([1.0]), torch.tensor([1]), "wrong"),
    ],
)
def test_what_counts_as_the_same(got, want, status):
    checks = Checks()

    @checks.exercise
    def answer(attempt):
        attempt.expect(attempt(), want)

    assert checks.verdict("answer", lambda: got).status == status


def test_a_stub_prints_a_note_and_leaves_the_random_state_alone(capsys):
    def double(x, by):
        torch.rand(3)
        raise NotImplementedError

    before = torch.get_rng_state()
    check(double)
    assert "not written yet" in capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), before)


def test_a_renamed_function_is_told_the_names():
    with pytest.raises(ValueError, match="there are double"):
        check(len)


def course_double(x, by):
    return by * x


def stub(x, by):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("answer", "chosen", "said"),
    [
        (lambda x, by: x + x, "mine", "runs your code, my_double."),
        (lambda x, by: x + by, "course", "runs course_double, as my_double is not right yet."),
        (lambda x, by: x[5], "course", "not right yet"),
        (stub, "course", "runs course_double, as my_double is not written yet."),
    ],
)
def test_a_chapter_runs_the_readers_answer_only_if_it_is_right(capsys, answer, chosen, said):
    def my_double(x, by):
        return answer(x, by)

    versions = {"mine": my_double, "course": course_double}
    assert check.choose(my_double, course_double) is versions[chosen]
    assert said in capsys.readouterr().out


def test_a_crash_is_traced_to_the_readers_own_line():
    def my_double(x, by):
        doubled = by * x
        return torch.nn.functional.normalize(doubled, dim=3)

    message = check.verdict("my_double", my_double).message
    line = my_double.__code__.co_firstlineno + 2
    assert f"line {line} of your cell: return torch.nn.functional.normalize(" in message


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (lambda x: x.softmax(-1), "wrong"),
        (lambda x: torch.softmax(x, -1), "wrong"),
        (lambda x: torch.nn.Softmax(-1)(x), "wrong"),
        (lambda x: torch.special.softmax(x, -1), "wrong"),
        (lambda x: x.exp() / x.exp().sum(), "right"),
    ],
)
def test_a_forbidden_function_is_seen_however_it_is_spelt(answer, status):
    checks = Checks()

    @checks.exercise
    def by_hand(attempt):
        with attempt.without("softmax"):
            attempt(torch.zeros(2))

    assert checks.verdict("by_hand", answer).status == status
