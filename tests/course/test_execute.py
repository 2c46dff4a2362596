import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from classroom.execute import METADATA, main

WIDGET = """
from IPython.display import display
view = {"application/vnd.jupyter.widget-view+json": {"model_id": str(id(display))}}
display({"text/plain": "a picture", **view}, raw=True)
"""


def test_outputs_are_stored_cleanly_and_a_failing_notebook_is_left_alone(tmp_path, capsys):
    good, bad = tmp_path / "good.ipynb", tmp_path / "bad.ipynb"
    cells = [
        new_code_cell("print(1, flush=True); print(open('here').read())", execution_count=7),
        new_code_cell(WIDGET, metadata={"tags": ["widget"], "scrolled": True}),
        new_code_cell("unfolded_by_the_author = True", metadata={"tags": ["solution"]}),
    ]
    stale = {"kernelspec": {"name": "somebody-elses", "display_name": "Theirs"}}
    nbformat.write(new_notebook(cells=cells, metadata=stale), good)
    nbformat.write(new_notebook(cells=[new_code_cell("1 / 0")]), bad)
    (tmp_path / "here").write_text("2")
    before = bad.read_bytes()

    assert main([str(bad), str(good)]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert bad.read_bytes() == before
    stored = nbformat.read(good, as_version=4)
    assert stored.metadata == METADATA
    assert [cell.execution_count for cell in stored.cells] == [1, 2, 3]
    folded = {"tags": ["solution"], "jupyter": {"source_hidden": True}}
    assert [cell.metadata for cell in stored.cells] == [{}, {"tags": ["widget"]}, folded]
    assert [output.text for output in stored.cells[0].outputs] == ["1\n2\n"]
    assert stored.cells[1].outputs[0].data == {"text/plain": "a picture"}


@pytest.mark.parametrize("content", [None, "not JSON"])
def test_a_file_that_is_no_notebook_is_named(tmp_path, capsys, content):
    path = tmp_path / "chapter.ipynb"
    if content:
        path.write_text(content)
    with pytest.raises(SystemExit):
        main([str(path)])
    assert f"cannot read {path}" in capsys.readouterr().err
