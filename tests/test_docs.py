"""Each page's Python blocks run, top to bottom."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import daskgmm

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_code_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("name", [name for name in daskgmm.__all__ if name[0].isupper()])
def test_help_describes_every_parameter(name):
    kind = getattr(daskgmm, name)
    arguments = inspect.getdoc(kind).partition("Attributes:")[0]
    described = re.findall(r"^ {4}(\w+): ", arguments, re.MULTILINE)
    assert sorted(described) == sorted(inspect.signature(kind).parameters)
