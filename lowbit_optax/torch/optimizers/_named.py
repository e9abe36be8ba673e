"""The optimizers that have names. As in torch, each parameter has a state and a count of its own."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import optax
import torch
from torch.distributed.tensor import DTensor

from ...formats import choose
from ...formats.whole import WHOLE
from ...reports import REASONS, Row, Summary, summary
from ...transforms import WIDTHS
from .. import launch, peers
from ..launch import on_host, together
from ..state import (
    COUNTS,
    DITHER,
    RESIDUAL,
    STEP,
    Entry,
    Group,
    Recipe,
    Repeat,
    State,
    Stepped,
    Store,
    Values,
    asked_for,
    can_repeat,
    naming,
    placed,
    read,
)
from ._base import Base, checked, evaluate, mark_written

_NAMES = {"count": STEP, "count_m2": "slow_step", "mu": "exp_avg", "nu": "exp_avg_sq"}
_SMALL = 2.0**-30  # stands for every hyperparameter that has no bearing on the formats
_shape_and_type = operator.attrgetter("shape", "dtype")


class Named(Base):
    """An optimizer whose rule is a function from its hyperparameters to an Optax transformation."""

    _rule: ClassVar[Callable[..., optax.GradientTransformation]]
    # The hyperparameters that may change at any step without a compilation, and those of them that are decay rates.
    _numbers: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps", "weight_decay")
    _decays: ClassVar[tuple[str, ...]] = ("betas",)
    _beta_count: ClassVar[int] = 2
    _names: ClassVar[Mapping[str, str]] = {}
    _elementwise: ClassVar[bool] = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of a subclass's constructor."""
        defaults = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        params, options = defaults.pop("params"), defaults.pop("options")
        self._imported: dict[torch.Tensor, State] = {}
        self._in_backward: contextlib.ExitStack | None = None
        super().__init__(params, defaults, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._imported = {}
        self._repeats: dict[int, Repeat] = {}  # by the `id` of a step's first parameter
        self.__dict__.setdefault("_in_backward", None)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._in_backward:
            self._hook(len(self.param_groups) - 1, self._in_backward)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does."""
        loss = evaluate(closure)
        self._refresh()
        self._step((group, group["params"]) for group in self.param_groups)
        return loss

    def step_in_backward(self) -> contextlib.ExitStack:
        """From now on, steps each parameter as soon as `backward` has its gradient, and frees that gradient.

        Every backward pass is then a step, so gradients cannot be accumulated, clipped by their global norm or scaled
        by `GradScaler`. `step()` finds nothing left to do, and may stay in the loop for a scheduler's sake.

        Returns:
            An object whose `close()` goes back to ordinary steps. It is also a context manager.
        """
        if self._in_backward:
            raise RuntimeError("This optimizer already steps during backward.")
        with contextlib.ExitStack() as hooks:
            for number in range(len(self.param_groups)):
                self._hook(number, hooks)
            hooks.callback(setattr, self, "_in_backward", None)
            self._in_backward = hooks.pop_all()
        return self._in_backward

    @together()
    def summary(self) -> Summary:
        """The format and size of each trainable parameter's state, and why any is wider than asked."""
        self._refresh()
        rows: list[Row] = []
        weights = 0
        for group in self.param_groups:
            recipe, _ = self._recipe(group)
            for param in filter(lambda param: param.requires_grad, dict.fromkeys(group["params"])):
                entry = self._entries[param]
                plan = recipe.store(param, entry.setting).plan
                part = summary(plan.structure.unflatten(spec.struct for spec in plan.specs))
                reason = REASONS.get(entry.reason, "its shards have no room for a block")
                rows += [
                    row._replace(path=entry.name, reason=reason if row.reason == "full_precision" else row.reason)
                    for row in part.rows
                ]
                weights += part.weights
        return Summary(tuple(rows), weights)

    def _hook(self, number: int, hooks: contextlib.ExitStack) -> None:
        def step(param: torch.Tensor) -> None:
            if param not in self._entries:
                self._resolve()
            self._step([(self.param_groups[number], [param])])
            param.grad = None

        is_distributed = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        for param in dict.fromkeys(self.param_groups[number]["params"]):
            if param.requires_grad and is_distributed and not isinstance(param, DTensor):
                raise RuntimeError("Under DDP a step during backward would come before gradients are averaged.")
            if param.requires_grad:
                hooks.enter_context(param.register_post_accumulate_grad_hook(step))

    @torch.compiler.disable
    @torch.no_grad()
    @together()
    def _step(self, work: Iterable[tuple[Group, Sequence[torch.Tensor]]]) -> None:
        """Everything is checked and compiled before anything is written."""
        groups = [Stepped(*self._recipe(group), [x for x in params if x.grad is not None]) for group, params in work]
        if not (written := [param for group in groups for param in group.params]):
            return
        repeat = self._repeats.pop(id(written[0]), None)
        again = repeat.prepare(groups, self.state) if repeat else None
        # By identity, so that a parameter that is listed twice is stepped once.
        jobs, imported, repeatable = {}, {}, {}
        for recipe, numbers, params in groups:
            for param in params:
                if (repeat and again and id(param) in repeat.covered) or not param.numel():
                    continue
                entry, gradient = self._entries[param], self._gradient(param)
                store = recipe.store(param, entry.setting)
                job = store.job([param, *self._tensors(param, entry, store), gradient], numbers)
                if param in self._imported:
                    imported[id(param)] = functools.partial(self._step_imported, param, gradient, store, numbers)
                    continue
                jobs[id(param)] = job
                if can_repeat(param, job):
                    repeatable[id(param)] = job
        starts: list[Any] = [*filter(None, [again]), *launch.prepare(jobs.values()), *imported.values()]
        mark_written(written)
        for start in starts:
            start()
        if repeat and again and not repeatable:
            self._repeats[id(written[0])] = repeat
        elif repeatable and not again:
            self._repeats[id(written[0])] = Repeat(groups, repeatable, self.state)

    def _step_imported(
        self, param: torch.Tensor, gradient: torch.Tensor, store: Store, numbers: Sequence[float]
    ) -> None:
        """Takes the first step from the peer's own codes. Rounding them to ours first would add its error to theirs."""
        entry = self._entries[param]
        exact = store.recipe.store(param, entry.setting._replace(exact=True))
        state = exact.holding(self._values(self._imported.pop(param), param, store), param, entry)
        launch.run([exact.job([param, *state.values(), gradient], numbers)])
        self.state[param] = store.holding(read(state, param), param, entry)

    def _tensors(self, param: torch.Tensor, entry: Entry, store: Store) -> list[torch.Tensor]:
        """The parameter's state: new if it has none, and converted if its group now asks for other formats."""
        state = self.state[param]
        if not state:
            self._imported.pop(param, None)
            state.update(store.initial(param, entry))
        elif state.keys() != store.specs.keys():
            with naming(entry.name):
                state = self.state[param] = store.holding(read(state, param), param, entry)
        tensors = list(map(state.__getitem__, store.specs))
        if list(map(_shape_and_type, tensors)) != store.shapes_and_types:
            for key, spec in store.specs.items():
                spec.check(state[key], f"The state {key!r} of {entry.name!r}")
        return tensors

    def _resolve(self) -> None:
        super()._resolve()
        self._repeats = {}

    def _check_group(self, group: Group) -> None:
        self._recipe(group)

    def _recipe(self, group: Group) -> tuple[Recipe, list[float]]:
        """What is fixed about the group's rule, and the numbers that are not."""
        numbers: dict[str, tuple[float, ...]] = {}
        kind: Any = type(self)
        fixed = []
        for name in self._arguments:
            value = group[name]
            if name in self._numbers and not (name == "momentum" and value == 0):  # No momentum needs no state.
                numbers[name] = checked(name, value, self._beta_count if name == "betas" else None)
            else:
                fixed.append((name, tuple(value) if isinstance(value, list) else value))
        planned = tuple(
            (name, tuple(_like(x) if name in self._decays else _SMALL for x in values))
            for name, values in numbers.items()
        )
        return _recipe(kind, tuple(fixed), planned), [x for values in numbers.values() for x in values]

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

    def _read(self, groups: list[Group], states: dict[torch.Tensor, State], convert: bool) -> Callable[[], None]:
        new, imported = {}, {}
        for group in groups:
            recipe, _ = self._recipe(group)
            for param in filter(states.__contains__, dict.fromkeys(group["params"])):
                entry, saved = self._entries[param], states[param]
                store = recipe.store(param, entry.setting)
                with naming(entry.name):
                    if saved.keys() == store.specs.keys():
                        for key, spec in store.specs.items():
                            spec.check(saved[key], repr(key))
                        new[param] = {key: placed(saved[key], param, entry.offload) for key in store.specs}
                    elif DITHER in saved:
                        values = self._values(saved, param, store)
                        _check_options(saved, store, convert)
                        new[param] = store.holding(values, param, entry)
                    elif saved := peers.plain(saved):
                        new[param] = store.holding(self._values(saved, param, store), param, entry)
                        if peers.has_codes(saved):
                            imported[param] = copy.deepcopy(saved)

        def install() -> None:
            self.state.update(new)
            self._imported = imported

        return install

    def _values(self, saved: State, param: torch.Tensor, store: Store) -> Values:
        """The values in a saved state, which must have just the moments that `store` keeps."""
        values = peers.read(saved, param, store.moments)
        found = values.keys() - {*COUNTS, RESIDUAL}
        if found != set(store.moments):
            raise ValueError(f"It has {sorted(found)}, but {type(self).__name__} keeps {sorted(store.moments)}.")
        if STEP in store.specs and STEP not in values:
            raise ValueError(f"{STEP!r} is missing.")
        return values


def _check_options(saved: State, store: Store, convert: bool) -> None:
    theirs, ours = asked_for(saved), asked_for(store.specs)
    if theirs != ours and not convert:
        raise ValueError(
            f"It has {sorted(theirs - ours)} where this optimizer's options give {sorted(ours - theirs)}. "
            "To convert it, use load_state_dict(state_dict, convert=True)."
        )


_decays: dict[Any, float] = {}


@functools.lru_cache(maxsize=256)
def _like(decay: float) -> float:
    """The first decay rate seen that gets the same formats as `decay`, so that a schedule of rates shares one plan."""
    cases = itertools.product([width for width in WIDTHS if width not in WHOLE], (False, True), (False, True))
    formats = tuple(choose(width, signed=signed, decay=decay, paired=paired).name for width, signed, paired in cases)
    return _decays.setdefault((formats, decay == 0, decay >= 1), decay)


@functools.cache
def _recipe(kind: Any, fixed: tuple[Any, ...], planned: tuple[tuple[str, tuple[float, ...]], ...]) -> Recipe:
    def build(numbers: Sequence[Any] | jax.Array, options: dict[str, Any]) -> optax.GradientTransformation:
        stream = iter(numbers)
        given = {name: tuple(next(stream) for _ in values) for name, values in planned}
        return kind._rule(options, **dict(fixed), **{name: x if name == "betas" else x[0] for name, x in given.items()})

    numbers = [x for _, values in planned for x in values]
    with on_host():
        build(numbers, {"bits": 8, "weight_rounding": None})  # so that the rule refuses bad arguments now
    return Recipe(build, numbers, {**_NAMES, **kind._names}, kind._elementwise)
