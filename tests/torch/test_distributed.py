"""Two gloo processes on this machine, under DDP, FSDP and ZeRO, and their forked children. worker.py has the cases."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from tests.torch.worker import CASES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("XLA_")}
    environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    root = pathlib.Path(__file__).parents[2]
    commands = [[sys.executable, "-m", "tests.torch.worker", str(rank), folder] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment, cwd=root) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes(case, results):
    for result in results:
        assert result.get(case) == "passed", result.get(case, "An earlier case failed.")
