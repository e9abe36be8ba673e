"""One of the two processes of test_distributed.py: `python -m tests.torch.worker RANK FOLDER`."""

import copy
import datetime
import json
import multiprocessing
import os
import pathlib
import sys
import traceback

import optax
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import lowbit_optax.torch as lowbit
from lowbit_optax.torch.optimizers import Named
from tests.torch.helpers import MATRIX, VECTOR, assert_same, error, flat, reloaded, train, weights


def network(dtype=torch.float32):
    """Odd first axes make uneven shards. The last layer's one row leaves the second process none."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(136, 65), torch.nn.Tanh(), torch.nn.Linear(65, 1, bias=False)
    return torch.nn.Sequential(*layers).to(dtype)


def sharded(net):
    return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))


def whole(net):
    return flat(x.full_tensor() if isinstance(x, DTensor) else x for x in net.parameters())


def fit(net, optimizer, steps, ranks=None):
    losses = []
    for _ in range(steps):
        batches = [torch.randn(16, 136, generator=torch.Generator().manual_seed(i)) for i in ranks or [dist.get_rank()]]
        inputs = torch.cat(batches).to(next(net.parameters()).dtype)
        loss = (net(inputs).float() - inputs[:, :1].float()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def adamw(net):
    return lowbit.AdamW(net.named_parameters(), 3e-3, bits=4, min_size=32)


def trains_saves_and_resumes(wrap, dtype, folder):
    net = wrap(network(dtype))
    optimizer = adamw(net)
    losses = fit(net, optimizer, 20)
    assert losses[-1] < losses[0] / 4
    assert optimizer.summary().bits_per_weight < 10
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(net, optimizer))), checkpoint_id=folder)
    resumed = wrap(network(dtype))
    second = load(resumed, folder)
    fit(net, optimizer, 3)
    fit(resumed, second, 3)
    assert_same(whole(resumed), whole(net))
    copies = [torch.empty_like(whole(net)) for _ in range(2)]
    dist.all_gather(copies, whole(net))
    assert_same(*copies)
    return optimizer


def load(net, folder):
    optimizer = adamw(net)
    saved = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer)))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(net, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    return optimizer


def ddp(dtype, folder):
    optimizer = trains_saves_and_resumes(torch.nn.parallel.DistributedDataParallel, dtype, folder)
    with pytest.raises(RuntimeError, match="DDP"):
        optimizer.step_in_backward()


def fsdp(dtype, folder):
    optimizer = trains_saves_and_resumes(sharded, dtype, folder)
    assert all(isinstance(x, DTensor) for state in optimizer.state.values() for x in state.values() if x.ndim)
    assert {int(state["step"]) for state in optimizer.state.values()} == {23}

    # A mesh of one process is another way to split the same checkpoint.
    alone = fully_shard(network(dtype), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
    states = [load(model, folder).state.values() for model in (alone, sharded(network(dtype)))]
    assert_same(*([[x.full_tensor() for x in state.values() if x.ndim] for state in found] for found in states))


def fsdp_is_one_process(folder):
    """LAMB needs norms of whole parameters, and torch.optim's state is sharded too."""
    start = whole(network())
    one, two = network(), sharded(network())
    fit(one, lowbit.LAMB(one.parameters(), 0.01, bits=16), 5, ranks=[0, 1])
    fit(two, lowbit.LAMB(two.parameters(), 0.01, bits=16), 5)
    assert error(whole(two), whole(one), start) < 1e-3

    one, two = sharded(network()), sharded(network())
    theirs, ours = torch.optim.AdamW(one.parameters()), lowbit.AdamW(two.parameters())
    fit(one, theirs, 5)
    two.load_state_dict(one.state_dict())
    ours.load_state_dict(theirs.state_dict())
    start = whole(one)
    fit(one, theirs, 2)
    with ours.step_in_backward():
        fit(two, ours, 2)
    assert error(whole(two), whole(one), start) < 0.03


def last_axis(folder):
    """Tensor parallelism splits rows. Blocks shrink to 96, which divides each half."""
    mesh, start = init_device_mesh("cpu", (2,)), torch.randn(32, 192, generator=torch.Generator().manual_seed(0))
    param = torch.nn.Parameter(distribute_tensor(start, mesh, [Shard(1)]))
    exact = torch.nn.Parameter(copy.deepcopy(start))
    ours, theirs = lowbit.AdamW([param]), torch.optim.AdamW([exact])
    for step in range(5):
        exact.grad = torch.randn(32, 192, generator=torch.Generator().manual_seed(step))
        param.grad = distribute_tensor(exact.grad, mesh, [Shard(0)])
        ours.step()
        theirs.step()
    assert error(param.detach().full_tensor(), exact.detach(), start) < 0.03
    assert ours.summary().bits_per_weight < 17


def fsdp_state_and_accumulators(folder):
    """Writes to the moments, clipping by the norm of all shards, and the way back to torch.optim."""
    one, two = sharded(network()), sharded(network())
    theirs, ours = torch.optim.AdamW(one.parameters(), eps=1e-3), lowbit.AdamW(two.parameters(), eps=1e-3, min_size=32)
    start, norms = whole(one), []
    theirs.register_step_pre_hook(lambda *_: norms.append(torch.nn.utils.clip_grad_norm_(one.parameters(), 0.1)))
    with ours.step_in_backward(max_grad_norm=0.1):
        for net, optimizer in ((one, theirs), (two, ours)):
            fit(net, optimizer, 3)
            for state in optimizer.state.values():
                state["exp_avg"].mul_(3)
            fit(net, optimizer, 2)
    assert error(whole(two), whole(one), start) < 0.03
    assert ours.grad_norm.item() == pytest.approx(norms[-1].full_tensor().item(), rel=0.01)
    expected = theirs.state[one[0].weight]["exp_avg"].full_tensor()
    if dist.get_rank() == 0:  # Reading a shard needs no other process.
        assert error(ours.state[two[0].weight]["exp_avg"].to_local(), expected[:33]) < 0.03
    theirs.load_state_dict(ours.state_dict(dequantize=True))
    one.load_state_dict(two.state_dict())
    start = whole(one)
    fit(one, theirs, 1)
    with ours.step_in_backward(max_grad_norm=0.1):
        fit(two, ours, 1)
    assert error(whole(two), whole(one), start) < 0.01


def fsdp1(use_orig_params, folder):
    """Saved by two processes, and resumed by two and by one."""

    def start(group=None):
        net = FSDP(network(), group, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        # On the CPU, FSDP1's offloading copies nothing, and each moment that it gathers overwrites the last.
        config = FullOptimStateDictConfig(offload_to_cpu=False)
        FSDP.set_state_dict_type(net, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
        return net, lowbit.AdamW(net.parameters(), 3e-3)

    def change(net, optimizer):
        before = flat(net.state_dict().values())
        fit(net, optimizer, 2, ranks=[0])
        return flat(net.state_dict().values()) - before

    net, optimizer = start()
    fit(net, optimizer, 5)
    model, saved = copy.deepcopy((net.state_dict(), FSDP.optim_state_dict(net, optimizer)))
    expected = change(net, optimizer)
    assert optimizer.summary().bits_per_weight < 18
    for group in (None, dist.new_subgroups(1)[0]):
        resumed, second = start(group)
        resumed.load_state_dict(model)
        second.load_state_dict(FSDP.optim_state_dict_to_load(resumed, second, copy.deepcopy(saved), group=group))
        assert error(change(resumed, second), expected) < 0.02
    for refused in (lowbit.LAMB, lambda params: lowbit.Optimizer(params, optax.adam(0.1))):
        with pytest.raises(ValueError, match="Use FSDP2"):
            refused(net.parameters())


def zero_redundancy(folder):
    """Each process has one of the matrices, and the rules name one or the other."""

    def start(pick):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(136, 65, bias=False), torch.nn.Linear(65, 136, bias=False))
        return net, ZeroRedundancyOptimizer(net.parameters(), lowbit.AdamW, lr=3e-3, full_precision=pick(net))

    net, optimizer = start(lambda net: net[1])
    losses = fit(net, optimizer, 10, ranks=[0])
    assert losses[-1] < 0.7 * losses[0]
    for rank in range(2):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = reloaded(optimizer.state_dict())
    resumed, second = start(lambda _: "1.*")
    resumed.load_state_dict(net.state_dict())
    second.load_state_dict(saved)
    assert_same(fit(resumed, second, 3, ranks=[0]), fit(net, optimizer, 3, ranks=[0]))
    assert (second.optim.summary().bits_per_weight == 64) == (dist.get_rank() == 1)
    with pytest.raises(ValueError, match="matches no parameter"):
        start(lambda _: "2.*")


def preallocation(folder):
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def in_forked_child(optimizer):
    """What a child says of its step: "stepped", or its error."""

    def step():
        try:
            assert train(optimizer, 1).ne(flat(weights(VECTOR))).all()
            answers.put("stepped")
        except RuntimeError as refusal:
            answers.put(str(refusal))

    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=step, daemon=True)
    child.start()
    try:
        return answers.get(timeout=60)
    finally:
        child.kill()


def fork_before_a_step(folder):
    for kind in Named.__subclasses__():  # None of them opens JAX.
        kind(weights(MATRIX))
    if dist.get_rank() == 0:
        assert in_forked_child(lowbit.AdamW(weights(VECTOR))) == "stepped"


def fork_after_a_step(folder):
    assert "'spawn'" in in_forked_child(lowbit.AdamW(weights(VECTOR)))


CASES = {
    "a child forked before the first step runs": fork_before_a_step,
    "DDP float32": lambda folder: ddp(torch.float32, folder),
    "DDP bfloat16": lambda folder: ddp(torch.bfloat16, folder),
    "FSDP2 float32": lambda folder: fsdp(torch.float32, folder),
    "FSDP2 bfloat16": lambda folder: fsdp(torch.bfloat16, folder),
    "FSDP2 against one process": fsdp_is_one_process,
    "FSDP2's state and accumulators": fsdp_state_and_accumulators,
    "FSDP1": lambda folder: fsdp1(False, folder),
    "FSDP1 with the original parameters": lambda folder: fsdp1(True, folder),
    "ZeroRedundancyOptimizer": zero_redundancy,
    "a split last axis": last_axis,
    "JAX does not preallocate": preallocation,
    "a child forked after a step is refused": fork_after_a_step,
}


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timeout, world_size=2, rank=rank)
    results = {}
    for name, case in CASES.items():
        try:
            case(folder / name)
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
            break  # The processes may be out of step now.
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), pathlib.Path(sys.argv[2]))
