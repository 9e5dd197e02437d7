"""Runs the Python blocks of each page of the manual, in order, on two ranks."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FRAMEWORK = re.compile(r"^import (torch|jax)\b", re.MULTILINE)


def script_of(page):
    """The page with all but its code blanked, so that a traceback has the page's line numbers."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def case_of(page):
    marks = [pytest.mark.frameworks] if FRAMEWORK.search(script_of(page)) else []
    return pytest.param(page, id=page.name, marks=marks)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(page)]


@pytest.mark.mpi_ranks(2)
@pytest.mark.parametrize("page", [case_of(page) for page in PAGES])
def test_the_samples_run_and_their_assertions_hold(page, mpi_tmp_path, monkeypatch):
    script = script_of(page)
    for framework in FRAMEWORK.findall(script):
        pytest.importorskip(framework)
    monkeypatch.chdir(mpi_tmp_path)
    exec(compile(script, page, "exec"), {"__name__": "__main__"})
