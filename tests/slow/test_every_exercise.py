"""What tests/test_one_mistake.py tries on chapter 3, on every exercise of the course."""

from classroom.answers import stubs
from tests.clones import cell_with
from tests.course import each_chapter, read, right_answers
from tests.slips import FORMS, answered, not_right, with_definitions
from tests.slow.test_answered_chapters import KERNELS
from tests.test_exercises import checks
from tutorial_code.teaching.exercises.checking import OWNER, courses_name


@each_chapter
def test_a_syntax_error_costs_one_mark(chapter):
    for name in stubs(read(chapter)):
        notebook, cells = answered(chapter)
        cells[name].source += "("
        assert not_right(chapter, notebook) == {name}


@each_chapter
def test_the_readers_work_is_right_in_any_form_and_the_courses_in_none(chapter):
    variables, answers = with_definitions(chapter), right_answers(chapter)
    for name in stubs(read(chapter)):
        course = courses_name(OWNER.sub("", name))
        # The same steps as the course's, typed by the reader, use the chapter's helpers.
        exec(cell_with(read(chapter), f"check({course})").source.replace(course, name), variables)
        assert checks(chapter).verdict(name, variables[name]).status == "right"
        exec(f"import math, torch\n{answers[name].replace(name, 'own')}", variables)
        for form in FORMS[:1] if name in KERNELS else FORMS:  # Numba takes only plain functions
            verdict = checks(chapter).verdict(name, eval(form.format("own"), variables))
            assert verdict.status == "right", (form, verdict.message)
            borrowed = eval(form.format(course), variables)
            assert "the course's own" in checks(chapter).verdict(name, borrowed).message, form
