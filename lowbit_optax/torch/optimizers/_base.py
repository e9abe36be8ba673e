"""What all the torch optimizers share: options, the checks before a step, and loading that is all or nothing."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from .. import peers
from .._tensors import DOUBLES, FLOATS
from ..launch import together
from ..state import OPTIONS, Group, Roster, State, named, names_of, saved_parts
from ._arguments import HINTS, MODES, check_options, parsed
from ._embedding import stable_weights

States = dict[torch.Tensor, State]
_TYPES = (*FLOATS, *DOUBLES, torch.complex64)


class Base(torch.optim.Optimizer):
    """A torch optimizer with this package's options.

    Attributes:
        converts_options: Whether to load states of ours that were made with other options, for tools that call
            `load_state_dict` themselves.
    """

    converts_options = False

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        defaults, options = ({name: parsed(name, x) for name, x in given.items()} for given in (defaults, options))
        check_options(options, strict=True)
        self._arguments = tuple(defaults)  # torch and other libraries add to the defaults.
        self._roster = Roster({name: options[name] for name in OPTIONS if name in options}, stable_weights)
        self._is_complete = False
        super().__init__(params, defaults)
        self._is_complete = True
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_arguments", "_roster", "_is_complete", "converts_options")
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            for name in param_group.keys() & {*self._arguments, *OPTIONS, *MODES}:
                param_group[name] = parsed(name, param_group[name])
            check_options(param_group, strict=False)
            self._roster.mark_shared(param_group)
            for name, param in next(named([param_group])).items():
                if param.dtype not in _TYPES and param.requires_grad:
                    raise TypeError(f"The parameter {name!r} is {param.dtype}, which cannot be trained.")
            self._check_group(param_group)
            if self._is_complete:  # A pattern needs to match in only one of the first groups.
                self._refresh()
        except Exception:
            self.param_groups.pop()
            raise

    def state_dict(self, *, dequantize: bool = False) -> dict[str, Any]:
        """As in torch. It holds tensors and plain containers only, so it loads with `weights_only=True`.

        Args:
            dequantize: Whether to give the state dict that the torch.optim namesake loads, with float32 moments.
        """

        def convert(_: object, saved: dict[str, Any]) -> None:
            self._refresh()
            with torch.no_grad(), together():
                states = self._saved(dequantize)
            for live, group in zip(self.param_groups, saved["param_groups"]):
                saved["state"] |= {key: states[x] for x, key in zip(live["params"], group["params"]) if x in states}
                for name in ("bits", "full_precision"):  # They may hold functions and modules.
                    if name in group and not isinstance(group[name], int | str):
                        del group[name]

        with self.register_state_dict_post_hook(convert, prepend=True):  # so that the user's hooks see the result
            return super().state_dict()

    def load_state_dict(
        self, state_dict: dict[str, Any], *, convert: bool = False, flashoptim: Mapping[str, bool] | None = None
    ) -> None:
        """Loads the state and the hyperparameters, or raises and changes nothing. The options stay as they are.

        Args:
            state_dict: One of ours, or one from torch.optim, bitsandbytes, torchao, lpmm, FlashOptim or torchdistx.
            convert: Whether to take a state of ours that was made with other options, or the moments of a peer whose
                steps differ from ours.
            flashoptim: The settings that FlashOptim's files leave out: "decouple_lr", "nesterov" and "sgdw".
        """
        if not isinstance(state_dict, dict):
            raise TypeError(f"load_state_dict takes the dict that state_dict returns, not {type(state_dict).__name__}.")
        if unknown := set(flashoptim or ()).difference(peers.UNRECORDED):
            raise ValueError(f"flashoptim takes {', '.join(peers.UNRECORDED)}, not {min(unknown)!r}.")
        live = list(self.param_groups)
        groups: list[Group] = []
        states: dict[Any, Any] = {}

        def read(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            matched, by_param, others = self._match(saved, flashoptim or {})
            with torch.no_grad(), together():
                states.update(self._loaded(matched, by_param, convert) | copy.deepcopy(others))
            groups.extend(matched)
            return {"state": {}, "param_groups": [{"params": range(len(group["params"]))} for group in groups]}

        def install(_: object) -> None:
            for group, new in zip(live, groups):
                group.update(new)
            self.param_groups = live
            self.state.update(states)

        # torch would cast codes to the weights' type, so it is given nothing to load. It runs the user's hooks.
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self.register_load_state_dict_pre_hook(read))
            hooks.enter_context(self.register_load_state_dict_post_hook(install, prepend=True))
            super().load_state_dict(state_dict)

    def _check_group(self, group: Group) -> None:
        """Raises if the group's hyperparameters or parameters do not suit the optimizer."""
        raise NotImplementedError

    def _saved(self, dequantize: bool) -> States:
        """Each parameter's entry in a state dict."""
        raise NotImplementedError

    def _loaded(self, groups: list[Group], states: States, convert: bool) -> States:
        """Checks and converts saved states, for the groups as they will be."""
        raise NotImplementedError

    def _hyperparameters(self, saved: Group) -> Group:
        """What to take of a saved group."""
        skipped = ("params", "param_names", *OPTIONS, *HINTS, *MODES)
        return {name: copy.deepcopy(value) for name, value in saved.items() if name not in skipped}

    def _refresh(self) -> bool:
        """Follows direct writes to a group's options or to its list of parameters. Returns whether there were any."""
        return self._roster.refresh(self.param_groups)

    def _gradient(self, param: torch.Tensor, *, may_be_sparse: bool = False) -> torch.Tensor:
        """The parameter's gradient, split as the parameter is. Raises if either cannot be stepped."""
        gradient: Any = param.grad
        fault = ""
        if gradient.layout != torch.strided and not (may_be_sparse and gradient.is_sparse):
            fault = "has a sparse gradient. Use sparse=False in its layer, or SGD, Adagrad or torch.optim.SparseAdam"
        elif param.dtype not in _TYPES or gradient.dtype not in _TYPES or param.is_complex() != gradient.is_complex():
            fault = f"is {param.dtype} with a {gradient.dtype} gradient, which cannot be stepped"
        elif not (param.is_cpu or param.is_cuda):
            fault = f"is on {param.device}. It must be on the CPU or on a CUDA device"
        elif gradient.shape != param.shape:
            fault = f"has shape {tuple(param.shape)}, but its gradient has {tuple(gradient.shape)}"
        elif not param.is_contiguous() and _overlaps(param):
            fault = "has elements that share their memory. Clone it"
        elif isinstance(param, DTensor):
            if self._roster[param].offload and not param.is_cpu:
                fault = "is a DTensor, whose state cannot be offloaded. Use FSDP's CPUOffloadPolicy"
            elif gradient.placements != param.placements:
                gradient = gradient.redistribute(placements=param.placements)
        if fault:
            raise ValueError(f"The parameter {self._roster[param].name!r} {fault}.")
        return gradient.resolve_conj() if gradient.is_complex() else gradient

    def _match(self, saved: Mapping[str, Any], flashoptim: Mapping[str, bool]) -> tuple[list[Group], States, State]:
        """The groups as they will be after loading, each parameter's saved state, and what is no parameter's."""
        self._refresh()
        saved_groups, saved_states = saved_parts(saved)
        if len(saved_groups) != len(self.param_groups):
            raise ValueError(
                f"The state dict has {len(saved_groups)} parameter groups, and this optimizer {len(self.param_groups)}."
            )
        groups: list[Group] = []
        states: States = {}
        for number, (ours, theirs) in enumerate(zip(self.param_groups, saved_groups)):
            if len(theirs["params"]) != len(ours["params"]):
                counts = f"{len(theirs['params'])} parameters in the state dict, and {len(ours['params'])} here"
                raise ValueError(f"Group {number} has {counts}.")
            pairs = zip(ours["params"], _keys_in_order(theirs, ours))
            own = {param: saved_states[key] for param, key in pairs if saved_states.get(key)}
            names = {"param_names": list(theirs["param_names"])} if "param_names" in theirs else {}
            if peers.is_flashoptim(theirs, own.values()):
                theirs = peers.flashoptim_hyperparameters(theirs, ours, flashoptim)
            elif flashoptim:
                raise ValueError("flashoptim is given, but the state dict is not FlashOptim's.")
            groups.append(names | ours | self._hyperparameters(theirs))
            self._check_group(groups[-1])
            states |= own
        listed = {key for group in saved_groups for key in group["params"]}
        return groups, states, {key: value for key, value in saved_states.items() if key not in listed}


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def mark_written(params: Iterable[torch.Tensor]) -> None:
    """Lets autograd refuse a backward pass through weights that have changed since the forward one."""
    torch.autograd.graph.increment_version(list(params))


def _keys_in_order(saved: Group, ours: Group) -> list[Any]:
    """The saved key of each of our parameters: by name where both sides have the same names, or else by position."""
    keys, theirs, names = saved["params"], names_of(saved), names_of(ours)
    # torch's distributed checkpoints have names for keys, and have put those in our order already.
    if not theirs or not names or isinstance(keys[0], str):
        return list(keys)
    by_name = dict(zip(theirs, keys))
    return [by_name[name] for name in names] if sorted(by_name) == sorted(names) else list(keys)


def _overlaps(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
