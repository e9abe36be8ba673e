"""The package as users get it: in a fresh environment, away from the checkout."""

import pathlib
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


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_trains(source, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path)

    if source == "wheel":
        run(uv.find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
    run(uv.find_uv_bin(), "venv", "--quiet", "--python", sys.executable, "env")
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(uv.find_uv_bin(), "pip", "install", "--quiet", "--python", "env", package)
    run(tmp_path / "env/bin/python", "-I", "-c", TRAIN)
