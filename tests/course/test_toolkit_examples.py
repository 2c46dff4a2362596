"""The examples of the page that explains the toolkit."""

import re

from nbformat.v4 import new_code_cell, new_notebook

from classroom.execute import execute
from tests.chapters import ROOT

SUPPOSED = """
import logging
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
logits = torch.randn(len(tokenizer))
hub = logging.getLogger("huggingface_hub.utils._http")
hub.warning("Warning: You are sending unauthenticated requests to the HF Hub.")
hub.warning("A real warning.")
"""


def test_the_documented_examples_run_and_only_a_real_warning_shows(tmp_path):
    page = (ROOT / "docs/chapters.md").read_text(encoding="utf-8")
    first, *others = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    notebook = new_notebook(cells=[new_code_cell(code) for code in (first, SUPPOSED, *others)])
    execute(notebook, tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    warnings = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert set(warnings.splitlines()) == {"A real warning."}
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 6
