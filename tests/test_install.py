"""The package as users get it: in a fresh environment, away from the checkout."""

import os
import pathlib
import re
import subprocess
import sys

import pytest
import uv

ROOT = pathlib.Path(__file__).parents[1]
TRAIN = """
import jax, jax.numpy as jnp, lowbit_optax as lowbit
assert "site-packages" in lowbit.__file__
x, teacher = (jax.random.normal(jax.random.key(i), (128, 128)) for i in range(2))
loss = lambda w: jnp.mean((x @ (w - teacher)) ** 2)
tx, w = lowbit.adamw(0.05, bits=4, implementation="cpu"), jnp.zeros((128, 128))
step, state = jax.jit(lambda w, state: lowbit.step(tx, jax.grad(loss)(w), state, w)), tx.init(w)
for _ in range(200):
    w, state = step(w, state)
assert loss(w) < 0.01 * loss(0 * w), loss(w)
"""
# A type checker must flag each of these lines.
MISTAKES = """\
lowbit.adamw("oops")
lowbit.adamw(1e-3, bitz=4)
lowbit.adamw(1e-3, bits=5)
lowbit.adamw(1e-3, weight_rounding="stocastic")
lowbit.scale_by_adam(weight_rounding="kahan")
lowbit.quantize(optax.adam(1e-3), implementation="cuda")
lowbit.round_weights("kahn")
lowbit.adamww(1e-3)
lowbit.torch.AdamW([], bitz=4)
lowbit.torch.AdamW([], bits=5)
lowbit.torch.AdamW([], weight_rounding="stocastic")
lowbit.torch.AdamWW([])
"""


def run(*command, cwd):
    subprocess.run(command, check=True, cwd=cwd)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(uv.find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_trains(source, wheel, tmp_path):
    run(uv.find_uv_bin(), "venv", "--quiet", "--python", sys.executable, "env", cwd=tmp_path)
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(uv.find_uv_bin(), "pip", "install", "--quiet", "--python", "env", package, cwd=tmp_path)
    run(tmp_path / "env/bin/python", "-I", "-c", TRAIN, cwd=tmp_path)


def test_mypy_flags_mistakes_and_passes_the_manual(wheel, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    work.mkdir()
    # A page's examples are fragments: they leave out the user's own variables, and give one name several uses.
    header = '# mypy: allow-redefinition, allow-untyped-defs, disable-error-code="name-defined"\n'
    (work / "mistakes.py").write_text(f"import optax, lowbit_optax as lowbit\n{MISTAKES}")
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        (work / f"page_{page.stem.replace('-', '_')}.py").write_text(header + "\n".join(blocks))
    # With the project's settings and cache, JAX and torch need not be read again.
    flags = [f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"]
    command = [sys.executable, "-m", "mypy", *flags, "."]
    report = subprocess.run(command, cwd=work, env=os.environ | {"PYTHONPATH": site}, capture_output=True, text=True)
    flagged = set(re.findall(r"^(\S+:\d+): error", report.stdout, re.MULTILINE))
    assert flagged == {f"mistakes.py:{line + 2}" for line in range(len(MISTAKES.splitlines()))}, report.stdout
