"""Prints the machine's versions, and fails if `make gpu-check` cannot use them: `python -m benchmarks.gpu_versions`."""

import importlib.metadata
import pathlib
import sys
import tomllib

from packaging.requirements import Requirement

PROJECT = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
NEEDED = [*PROJECT["dependencies"], *EXTRAS["torch"], *EXTRAS["flax"], "triton", "chex", "pytest", "pytest-xdist"]
NEEDED += ["transformers", "accelerate", "matplotlib", "tqdm"]


def faults(platform: str) -> list[str]:
    found = []
    for requirement in map(Requirement, NEEDED):
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{requirement} is not installed")
            continue
        print(requirement.name, version)
        if not requirement.specifier.contains(version, prereleases=True):
            found.append(f"{requirement} is needed, not {version}")
    if found:
        return found

    import jax
    import torch

    print(jax.devices()[0].device_kind)
    sees = {"JAX": jax.default_backend() == platform, "torch": torch.cuda.is_available() or platform == "cpu"}
    return [f"{library} sees no {platform}" for library in sees if not sees[library]]


if __name__ == "__main__":
    sys.exit("; ".join(faults(*sys.argv[1:] or ["gpu"])) or None)
