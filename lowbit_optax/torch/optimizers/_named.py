"""The optimizers that have names. As in torch, each parameter has a state and a count of its own."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch.nn.parameter import is_lazy

from ...reports import REASONS, Row, Summary
from .. import launch, peers
from .._tensors import is_flattened
from ..launch import together
from ..state import (
    BY_TYPE,
    DITHER,
    Group,
    GroupRecipe,
    Repeat,
    State,
    Stepped,
    Values,
    can_repeat,
    can_step_rows,
    copied,
    first_dither_step,
    named,
    naming,
    shown,
    step_rows,
)
from ._arguments import number
from ._backward import Accumulators, InBackward
from ._base import Base, States, evaluate, mark_written
from ._keeper import Keeper, own_part
from ._recipes import Algorithm

_REASONS = REASONS | {
    BY_TYPE: "complex and float64 weights are not quantized",
    "": "its shards have no room for a block",
}


class Named(Base):
    """An optimizer whose rule is a function from its hyperparameters to an Optax transformation.

    Attributes:
        grad_norm: While gradients are accumulated during backward, their norm at the last step, before any clipping.
    """

    _algorithm: ClassVar[Algorithm]
    _starts_at_once: ClassVar[bool] = False  # whether the namesake has state for a parameter before its first step
    _in_backward: InBackward | None = None
    _accumulators: Accumulators | None = None
    grad_norm: torch.Tensor | None = None

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a subclass's constructor."""
        defaults = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        params, options = defaults.pop("params"), defaults.pop("options")
        self._repeats: dict[int, Repeat] = {}  # by the `id` of a step's first parameter
        super().__init__(params, defaults, options)

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        with torch.no_grad():
            stepped = {x.param: self._entry_for(x, x.saved) for x in self._keepers() if self.state.get(x.param)}
        return super().__getstate__() | {"state": collections.defaultdict(dict, self.state | stepped)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._repeats = {}
        for param in (param for group in self.param_groups for param in group["params"] if param in self.state):
            self.state[param] = self._others(self.state[param]) | shown(self._own(self.state[param]), param)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does."""
        loss = evaluate(closure)
        self._refresh()
        if self._accumulators:
            self._step_accumulated(self._accumulators)
        else:
            self._step((group, group["params"]) for group in self.param_groups)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. It also drops what `step_in_backward` has accumulated."""
        super().zero_grad(set_to_none)
        if self._accumulators:
            self._accumulators.clear()

    def step_in_backward(
        self, *, accumulate: bool = False, max_grad_norm: float | None = None, bits: Literal[8, 16] | None = None
    ) -> contextlib.ExitStack:
        """From now on, takes each gradient as soon as `backward` has it, and frees it.

        With no arguments, every backward pass steps the weights, and `step()` finds nothing left to do. Otherwise each
        gradient is added to a compact accumulator, and `step()` steps from those and empties them. `GradScaler` and
        `clip_grad_norm_` see no gradients in either case.

        Args:
            accumulate: Whether to sum the gradients of all backward passes until `step()`.
            max_grad_norm: The norm that `step()` clips all the sums to. It implies `accumulate`.
            bits: The width of the accumulators, by default 16.

        Returns:
            An object whose `close()` goes back to ordinary steps. It is also a context manager.
        """
        if self._in_backward:
            raise RuntimeError("This optimizer already steps during backward.")
        if max_grad_norm is not None and not number("max_grad_norm", max_grad_norm) > 0:
            raise ValueError("max_grad_norm must be above zero. None does not clip.")
        accumulate = accumulate or max_grad_norm is not None
        if bits not in (None, 8, 16) or (bits and not accumulate):
            raise ValueError(f"bits is the accumulators' width, 8 or 16, and needs accumulate=True. It is {bits!r}.")
        self._refresh()
        hooks = InBackward(self._take_gradient)
        with contextlib.ExitStack() as unless_all_hook:
            unless_all_hook.push(hooks)
            hooks.hook(self.param_groups)
            unless_all_hook.pop_all()
        hooks.callback(self._leave_backward)
        self._in_backward = hooks
        if accumulate:
            self._accumulators = Accumulators(bits or 16, None if max_grad_norm is None else float(max_grad_norm))
        return hooks

    @together()
    def summary(self) -> Summary:
        """The format and size of each trainable parameter's state, and why any is wider than asked."""
        self._refresh()
        rows: list[Row] = []
        weights = 0
        for keeper in filter(lambda keeper: keeper.param.requires_grad, self._keepers()):
            part, reason = keeper.store.flat.summary(), keeper.entry.reason(keeper.param)
            for row in part.rows:
                is_overruled = row.reason == "full_precision" or reason == BY_TYPE
                rows.append(
                    row._replace(path=keeper.entry.name, reason=_REASONS[reason] if is_overruled else row.reason)
                )
            weights += keeper.param.numel() if reason == BY_TYPE else part.weights
        return Summary(tuple(rows), weights)

    @torch.compiler.disable
    @torch.no_grad()
    @together()
    def _step(self, work: Iterable[tuple[Group, Sequence[torch.Tensor]]]) -> None:
        """Everything is checked before anything is written."""
        launch.check_process()
        work = [(group, [x for x in params if x.grad is not None]) for group, params in work]
        groups = [Stepped(*self._recipe(group), params) for group, params in work]
        if not (written := [param for group in groups for param in group.params]):
            return
        repeat = self._repeats.pop(id(written[0]), None)
        again = repeat.prepare(groups, self.state) if repeat else None
        covered = repeat.covered if repeat and again else frozenset()
        # By identity, so that a parameter that is listed twice is stepped once.
        planned = {
            id(param): (param, self._plan(param, group, recipe, numbers))
            for (group, _), (recipe, numbers, params) in zip(work, groups)
            for param in (params if len(covered) < len(written) else ())
            if id(param) not in covered and param.numel()
        }
        jobs = {key: (param, job) for key, (param, job) in planned.items() if isinstance(job, launch.Job)}
        starts = [*filter(None, [again]), *launch.prepare(job for _, job in jobs.values())]
        starts += [start for _, start in planned.values() if callable(start)]
        mark_written(written)
        for start in starts:
            start()
        repeatable = {key: job for key, (param, job) in jobs.items() if can_repeat(param, job)}
        if repeat and again and not repeatable:
            self._repeats[id(written[0])] = repeat
        elif repeatable and not again:
            self._repeats[id(written[0])] = Repeat(groups, repeatable, self.state, self._own)

    def _plan(
        self, param: torch.Tensor, group: Group, recipe: GroupRecipe, numbers: Sequence[float]
    ) -> launch.Job | Callable[[], None]:
        """The parameter's step: a job that can share a launch, or a function that takes it alone."""
        gradient = self._gradient(param, may_be_sparse=self._algorithm.takes_sparse)
        keeper, state = self._keeper(param, recipe), self.state[param]
        self._check_param(param, keeper.entry.name, is_flat=keeper.entry.axes != param.ndim)
        with naming(keeper.entry.name):
            held = keeper.prepare(state)
        if isinstance(held, Values):
            if "betas" in self._arguments and keeper.is_unsettled(held, state, group["betas"]):
                return functools.partial(keeper.step_in_float32, state, gradient, numbers)
            return functools.partial(keeper.step_from, held, state, gradient, numbers)
        tensors = [param, *held, gradient]
        if not gradient.is_sparse:
            return keeper.store.job(tensors, numbers)
        if not (group["weight_decay"] or group.get("momentum")) and can_step_rows(keeper.store, tensors):
            return functools.partial(step_rows, keeper.store, tensors, numbers)
        return lambda: launch.run([keeper.store.job([param, *held, gradient.to_dense()], numbers)])

    @torch.compiler.disable
    @torch.no_grad()
    def _take_gradient(self, group: Group, param: torch.Tensor) -> None:
        if param not in self._roster:
            self._refresh()
        if self._accumulators:
            gradient, entry = self._gradient(param, may_be_sparse=self._algorithm.takes_sparse), self._roster[param]
            dither_step = self.state.get(param, {}).get(DITHER, first_dither_step(entry))
            self._accumulators.add(param, gradient, entry, torch.as_tensor(dither_step, dtype=torch.int32))
        else:
            self._step([(group, [param])])
        param.grad = None

    @torch.compiler.disable
    @torch.no_grad()
    @together()
    def _step_accumulated(self, accumulators: Accumulators) -> None:
        groups = {param: group for group in self.param_groups for param in group["params"]}
        for param, group in groups.items():
            if param.grad is not None:  # It was set by hand, or the parameter has no hook.
                self._take_gradient(group, param)
        for group in self.param_groups:
            self._recipe(group)  # so that a bad hyperparameter is refused before any sum is spent
        self.grad_norm = accumulators.norm()
        for batch in accumulators.batches(self.grad_norm):
            for param in batch:
                param.grad = batch[param]
            if len(batch) == 1:
                self._step([(groups[param], [param]) for param in batch])
            else:
                self._step((group, group["params"]) for group in self.param_groups)
            while batch:
                batch.popitem()[0].grad = None

    def _leave_backward(self) -> None:
        accumulators, self._in_backward, self._accumulators = self._accumulators, None, None
        if accumulators:
            with torch.no_grad():
                accumulators.release()

    def _saved(self, dequantize: bool) -> States:
        has_started = any(self.state.values())
        states = {}
        for keeper in self._keepers():
            is_due = has_started if not dequantize else self._starts_at_once
            if not (self.state.get(keeper.param) or (is_due and keeper.param.requires_grad)):
                continue
            # FSDP1 cuts each array of a state dict as it cuts the weights, which would cut through blocks.
            if dequantize or is_flattened(keeper.param):
                states[keeper.param] = self._entry_for(
                    keeper, functools.partial(keeper.dequantized, for_torch=dequantize)
                )
            else:
                states[keeper.param] = self._entry_for(keeper, keeper.saved)
        return states

    def _loaded(self, groups: list[Group], states: States, convert: bool) -> States:
        # A lazy parameter has no shape to check its state against until its first step.
        loaded: States = {param: copied(saved, param) for param, saved in states.items() if is_lazy(param)}
        for keeper in filter(lambda keeper: keeper.param in states, self._keepers(groups)):
            saved = states[keeper.param]
            own = {key: x for key, x in saved.items() if peers.is_read(key)}
            with naming(keeper.entry.name):
                state = keeper.loaded(own, convert or (self.converts_options and DITHER in own))
            if state := copied({key: x for key, x in saved.items() if key not in own}, keeper.param) | state:
                loaded[keeper.param] = state
        return loaded

    def _entry_for(self, keeper: Keeper, convert: Callable[[State], State]) -> State:
        state = self.state.get(keeper.param, {})
        with naming(keeper.entry.name):
            return self._others(state) | convert(self._own(state))

    def _own(self, state: State) -> State:
        return own_part(state, self._algorithm.moments.values())

    def _others(self, state: State) -> State:
        own = self._own(state)
        return {key: value for key, value in state.items() if key not in own}

    def _keepers(self, groups: list[Group] | None = None) -> Iterator[Keeper]:
        for group in groups or self.param_groups:
            recipe, _ = self._recipe(group)
            yield from (self._keeper(param, recipe) for param in dict.fromkeys(group["params"]) if not is_lazy(param))

    def _keeper(self, param: torch.Tensor, recipe: GroupRecipe) -> Keeper:
        return Keeper(param, self._roster[param], recipe, self._algorithm.moments.values(), type(self).__name__)

    def _recipe(self, group: Group) -> tuple[GroupRecipe, list[float]]:
        return self._algorithm.recipe(group, self._arguments)

    def _refresh(self) -> bool:
        if has_changed := super()._refresh():
            self._repeats = {}
            if self._in_backward:
                self._in_backward.hook(self.param_groups)
        return has_changed

    def _check_group(self, group: Group) -> None:
        self._recipe(group)
        for name, param in next(named([group])).items():
            if not is_lazy(param):
                self._check_param(param, name, is_flat=False)

    def _check_param(self, param: torch.Tensor, name: str, *, is_flat: bool) -> None:
        """`is_flat` says that it has taken the place of parameters of another shape."""
        if not self._algorithm.elementwise and (is_flat or is_flattened(param)):
            raise ValueError(
                f"{type(self).__name__} needs whole parameters, but {name!r} is a flat slice, as FSDP1 and DeepSpeed "
                "make. Use FSDP2."
            )

    def _hyperparameters(self, saved: Group) -> Group:
        taken = super()._hyperparameters(saved)
        if "betas" in taken and "betas" not in self._arguments:
            taken |= self._from_betas(taken.pop("betas"))
        if isinstance(taken.get("lr"), torch.Tensor) and not isinstance(self.defaults["lr"], torch.Tensor):
            taken["lr"] = taken["lr"].item()
        return taken

    def _from_betas(self, betas: Sequence[float]) -> Group:
        """The hyperparameters that bitsandbytes keeps as `betas`, for an optimizer that has no betas."""
        raise ValueError(f"The state dict has betas, so it is from another rule than this {type(self).__name__}.")
