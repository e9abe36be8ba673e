"""The notebooks, the docstrings and the manual's JAX examples all run."""

import doctest
import inspect
import pathlib
import re
import typing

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
    assert has_plot(nbclient.execute(nbformat.read(path, 4), cwd=str(path.parent)))


def test_the_notebooks_are_stored_with_their_plots():
    assert all(has_plot(nbformat.read(path, 4)) for path in (FIRST, *OTHERS))


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (lowbit, lowbit.flax, lowbit.nnx, lowbit.torch)
    for name in module.__all__
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if not typing.is_typeddict(PUBLIC[name])])
def test_a_docstring_lists_every_argument(name):
    listed = set()
    for names in re.findall(r"^ {4}([*\w, ]+):", inspect.getdoc(PUBLIC[name]), re.MULTILINE):
        listed.update(re.findall(r"\w+", names))
    is_plain_class = inspect.isclass(PUBLIC[name]) and not issubclass(PUBLIC[name], tuple)
    constructor = PUBLIC[name].__init__ if is_plain_class else PUBLIC[name]
    arguments = inspect.signature(inspect.unwrap(constructor)).parameters
    assert arguments.keys() - {"self", "parent", "name"} <= listed  # linen adds the last two.


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guide.md", "docs/memory.md", "docs/optimizers.md", "docs/sharding.md", "docs/state.md"]
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in lowbit.__all__ if not re.search(rf"`{name}\b", reference)] == []
