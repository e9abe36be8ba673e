"""What all the torch optimizers share: options, the checks before a step, and loading that is all or nothing."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from ...transforms import STABLE_EMBEDDING
from .._tensors import FLOATS
from ..launch import together
from ..state import OPTIONS, Entry, Group, State, check_names, named, resolve, saved_parts
from ._embedding import stable_weights

# torch's choices of how to run a step. Every step here is fused.
HINTS = ("foreach", "fused")
MODES = ("capturable", "differentiable")
_ROUNDING = 1e-12  # A scheduler that ends at zero may miss it by this much.


class Base(torch.optim.Optimizer):
    """A torch optimizer with this package's options."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._options = {name: value for name, value in options.items() if name not in HINTS + MODES}
        check_names(self._options, strict=True)
        _check_modes(options)
        self._arguments = tuple(defaults)  # torch and other libraries add to the defaults.
        self._entries: dict[torch.Tensor, Entry] = {}
        self._is_complete = False
        super().__init__(params, defaults)
        self._is_complete = True
        self._resolve()

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_options", "_arguments", "_entries", "_is_complete")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._resolved: Any = None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            check_names(param_group, strict=False)
            _check_modes(param_group)
            self._check_group(param_group)
            if self._is_complete:  # A pattern needs to match in only one of the first groups.
                self._resolve()
        except Exception:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """As in torch. It holds tensors and plain containers only, so it loads with `weights_only=True`."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for name in ("bits", "full_precision"):
                if name in group and not isinstance(group[name], int | str):
                    del group[name]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], *, convert: bool = False) -> None:
        """Loads the state and the hyperparameters, or raises and changes nothing. The options stay as they are.

        Args:
            state_dict: One of ours, or one from torch.optim, bitsandbytes, torchao, lpmm, FlashOptim or torchdistx.
            convert: Whether to take a state of ours that was made with other options.
        """
        if not isinstance(state_dict, dict):
            raise TypeError(f"load_state_dict takes the dict that state_dict returns, not {type(state_dict).__name__}.")
        live, loaded = list(self.param_groups), []

        def read(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, states = self._match(saved)
            with torch.no_grad(), together():
                loaded.append((groups, self._read(groups, states, convert)))
            return {"state": {}, "param_groups": [{"params": range(len(group["params"]))} for group in groups]}

        def install(_: Any) -> None:
            ((groups, install_state),) = loaded
            for group, new in zip(live, groups):
                group.update(new)
            self.param_groups = live
            install_state()

        # torch would cast codes to the weights' type, so it is given nothing to load. It runs the user's hooks.
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.register_load_state_dict_pre_hook(read))
            hooks.enter_context(self.register_load_state_dict_post_hook(install, prepend=True))
            super().load_state_dict(state_dict)

    def _check_group(self, group: Group) -> None:
        """Raises if the group's hyperparameters or parameters do not suit the optimizer."""
        raise NotImplementedError

    def _read(self, groups: list[Group], states: dict[torch.Tensor, State], convert: bool) -> Callable[[], None]:
        """Checks and converts saved states. Returns the function that makes them this optimizer's."""
        raise NotImplementedError

    def _hyperparameters(self, saved: Group) -> Group:
        """What to take of a saved group."""
        skipped = ("params", "param_names", *OPTIONS, *HINTS, *MODES)
        return {name: copy.deepcopy(value) for name, value in saved.items() if name not in skipped}

    def _resolve(self) -> None:
        # Between passes FSDP swaps a layer's weight for a gathered one, so what was found before still counts.
        stable = stable_weights() | {x for x, entry in self._entries.items() if entry.reason == STABLE_EMBEDDING}
        self._entries = resolve(self.param_groups, self._options, stable)
        self._resolved = self._group_options()

    def _refresh(self) -> None:
        """Follows direct writes to a group's options or to its list of parameters."""
        if self._resolved != self._group_options():
            self._resolve()

    def _group_options(self) -> list[Any]:
        return [
            [*map(id, group["params"]), *(_token(group.get(name)) for name in OPTIONS)] for group in self.param_groups
        ]

    def _gradient(self, param: torch.Tensor) -> torch.Tensor:
        """The parameter's gradient, split as the parameter is. Raises if either cannot be stepped."""
        gradient: Any = param.grad
        fault = ""
        if gradient.layout != torch.strided:
            fault = "has a sparse gradient. Use sparse=False in its layer, or torch.optim.SparseAdam for it"
        elif param.dtype not in FLOATS or gradient.dtype not in FLOATS:
            fault = f"is {param.dtype} with a {gradient.dtype} gradient. Both must be float32, bfloat16 or float16"
        elif not (param.is_cpu or param.is_cuda):
            fault = f"is on {param.device}. It must be on the CPU or on a CUDA device"
        elif gradient.shape != param.shape:
            fault = f"has shape {tuple(param.shape)}, but its gradient has {tuple(gradient.shape)}"
        elif not param.is_contiguous() and _overlaps(param):
            fault = "has elements that share their memory. Clone it"
        elif isinstance(param, DTensor):
            if self._entries[param].offload and not param.is_cpu:
                fault = "is a DTensor, whose state cannot be offloaded. Use FSDP's CPUOffloadPolicy"
            elif gradient.placements != param.placements:
                gradient = gradient.redistribute(placements=param.placements)
        if fault:
            raise ValueError(f"The parameter {self._entries[param].name!r} {fault}.")
        return gradient

    def _match(self, saved: Mapping[str, Any]) -> tuple[list[Group], dict[torch.Tensor, State]]:
        """This optimizer's groups as they will be after loading, and the saved state of each parameter."""
        self._refresh()
        saved_groups, saved_states = saved_parts(saved)
        if len(saved_groups) != len(self.param_groups):
            raise ValueError(
                f"The state dict has {len(saved_groups)} parameter groups, and this optimizer {len(self.param_groups)}."
            )
        groups: list[Group] = []
        states: dict[torch.Tensor, State] = {}
        for number, (params, theirs) in enumerate(zip(named(self.param_groups), saved_groups)):
            keys = theirs["params"]
            if len(keys) != len(params):
                raise ValueError(
                    f"Group {number} has {len(keys)} parameters in the state dict, and {len(params)} here."
                )
            if sorted(names := theirs.get("param_names", ())) == sorted(params):
                keys = list(map(dict(zip(names, keys)).get, params))
            states |= {param: saved_states[key] for param, key in zip(params.values(), keys) if saved_states.get(key)}
            groups.append(self.param_groups[number] | self._hyperparameters(theirs))
            self._check_group(groups[-1])
        return groups, states


def checked(name: str, value: Any, count: int | None = None) -> tuple[float, ...]:
    """A hyperparameter as floats: one number, or `count` decay rates."""
    try:
        values = (float(value),) if count is None else tuple(map(float, value))
    except (TypeError, ValueError, RuntimeError):
        values = ()
    if count is None and not (values and -_ROUNDING < values[0] < math.inf):
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}.")
    if count is not None and not (len(values) == count and all(0 <= x < 1 for x in values)):
        raise ValueError(f"{name} must be {count} numbers from 0 up to but not including 1, not {value!r}.")
    return values


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def mark_written(params: Iterable[torch.Tensor]) -> None:
    """Lets autograd refuse a backward pass through weights that have changed since the forward one."""
    torch.autograd.graph.increment_version(list(params))


def _token(option: Any) -> Any:
    """Something to compare an option by. Tensors compare element by element."""
    if isinstance(option, list | tuple):
        return list(map(_token, option))
    return id(option) if isinstance(option, torch.Tensor) else option


def _check_modes(arguments: Mapping[str, Any]) -> None:
    for name in MODES:
        if arguments.get(name):
            raise ValueError(f"{name}=True is not supported: the step runs outside torch's graphs.")


def _overlaps(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
