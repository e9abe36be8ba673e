"""The notebooks, the docstrings and the manual's JAX examples all run."""

import doctest
import pathlib
import re

import nbclient
import nbformat
import pytest

import lowbit_optax as lowbit

ROOT = pathlib.Path(__file__).parents[1]


FIRST, *OTHERS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize(
    "path", [FIRST, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)], ids=lambda x: x.stem
)
def test_a_notebook_runs_and_plots(path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(path.parent))
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("name", ["quantize", "step", "by_path", "round_weights", "import_state"])
def test_a_docstring_example_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(lowbit, name), name, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/optimizers.md", "docs/sharding.md", "docs/state.md"]
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in lowbit.__all__ if not re.search(rf"`{name}\b", reference)] == []
