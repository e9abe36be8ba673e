"""Weights and gradients for the torch tests. They keep to few shapes, since each shape is compiled for."""

import io

import torch

MATRIX, VECTOR = (32, 136), (7,)  # the first above min_size, with a short block in each row


def weights(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def give_gradients(params, step):
    """A steady signal under noise, the same for every call with this step."""
    steady, noise = torch.Generator().manual_seed(2), torch.Generator().manual_seed(100 + step)
    for param in params:
        gradient = torch.randn(param.shape, generator=steady) + torch.randn(param.shape, generator=noise)
        param.grad = gradient.to(param)


def train(optimizer, steps, start=0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(start, start + steps):
        give_gradients(params, step)
        optimizer.step()
    return flat(params)


def flat(params):
    return torch.cat([param.detach().flatten().float().cpu() for param in params])


def error(actual, expected, start=0):
    """The distance from `expected`, as a share of the way that it has come from `start`."""
    return ((actual - expected).norm() / (expected - start).norm()).item()


def as_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return file


def reloaded(saved):
    return torch.load(as_file(saved), weights_only=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def copies(optimizer):
    return [torch.nn.Parameter(x.detach().clone()) for group in optimizer.param_groups for x in group["params"]]


def next_update(optimizer, step):
    before = flat(copies(optimizer))
    return train(optimizer, 1, step) - before
