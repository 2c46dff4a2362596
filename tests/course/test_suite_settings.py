"""The root conftest.py, and the examples of the page that explains the toolkit."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from nbformat.v4 import new_code_cell, new_notebook

from classroom.execute import execute
from tests.chapters import ROOT

SKIPS = """
import pytest

@pytest.mark.skipif(True, reason="no tool")
def test_marked(): ...

def test_inside(): pytest.skip("no tool")
"""

THREADS = """
import os
import torch

def test_threads(): assert 2 * torch.get_num_threads() <= max(2, os.cpu_count())
"""

SUPPOSED = """
import logging
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
logits = torch.randn(len(tokenizer))
hub = logging.getLogger("huggingface_hub.utils._http")
hub.warning("Warning: You are sending unauthenticated requests to the HF Hub.")
hub.warning("A real warning.")
"""


@pytest.mark.parametrize(("ci", "summary"), [("", "3 skipped"), ("true", "1 failed, 2 errors")])
def test_a_skip_fails_in_ci_only(tmp_path, ci, summary):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_tool')")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert summary in result.stdout
    assert bool(result.returncode) == bool(ci)


@pytest.mark.parametrize(
    ("on_linux", "reason", "outcome"),
    [
        (False, "Windows cannot fork", "skipped"),
        (False, "no tool", "failed"),
        (True, "Windows", "failed"),
    ],
)
def test_ci_lets_only_another_system_skip_what_it_lacks(monkeypatch, on_linux, reason, outcome):
    settings = runpy.run_path(ROOT / "conftest.py")["fail_if_skipped_in_ci"]
    monkeypatch.setitem(settings.__globals__, "ON_LINUX", on_linux)
    monkeypatch.setenv("CI", "true")
    report = SimpleNamespace(skipped=True, outcome="skipped", longrepr=("file", 1, reason))
    assert settings(report).outcome == outcome


def test_two_workers_use_no_more_threads_than_there_are_cores(tmp_path):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/conftest.py").write_text("import torch")  # as ours does
    (tmp_path / "tests/test_threads.py").write_text(THREADS)
    # This test may itself run in a worker, whose settings would limit the threads from outside.
    inherited = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PYTEST_XDIST_")
    workers = ["-p", "xdist", "--numprocesses=2"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", *workers],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if not name.startswith(inherited)},
        capture_output=True,
        text=True,
    )
    assert "1 passed" in result.stdout


def test_the_documented_examples_run_and_only_a_real_warning_shows(tmp_path):
    page = (ROOT / "docs/chapters.md").read_text(encoding="utf-8")
    first, *others = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    notebook = new_notebook(cells=[new_code_cell(code) for code in (first, SUPPOSED, *others)])
    execute(notebook, tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    warnings = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert set(warnings.splitlines()) == {"A real warning."}
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 6
