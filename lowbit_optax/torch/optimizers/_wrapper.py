"""Any Optax transformation as a torch optimizer."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import optax
import torch
from jax.typing import ArrayLike
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from ...reports import Summary, summary
from ...transforms import holds_quantized, quantize, round_weights
from .. import launch
from .._tensors import Spec, is_flattened
from ..launch import on_host, precision, together
from ..state import DITHER, OPTIONS, FlatState, Group, StateTree, copied, is_of_tree, placed, tree_part
from ._arguments import number, parsed
from ._base import Base, States, evaluate, mark_written
from ._types import Number, TorchOptions

ByName = dict[str, torch.Tensor]


class Optimizer(Base):
    """Any Optax transformation as a torch optimizer, with its state in few bits.

    The transformation sees the groups as one dict from names to weights, so masks and norms work as they do in Optax. A
    group that begins to train later than the others has a state, and so a count and a norm, of its own.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either.
        transformation: A whole optimizer, such as `optax.adabelief(1e-3)`. If any of its state is quantized already,
            it is left as it is, and the options that choose formats are refused.
        lr: A factor on its updates, for torch's schedulers to write.
        weight_decay: The share of each weight that a step also takes away, times `lr`. A group may have its own.
        **options: Those of `AdamW`, such as `bits` and `full_precision`.

    Example:
        >>> import optax, torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.Optimizer(model.named_parameters(), optax.adabelief(1e-3), bits=4)
    """

    def __init__(
        self,
        params: ParamsT,
        transformation: optax.GradientTransformation,
        lr: Number = 1.0,
        *,
        weight_decay: float = 0,
        **options: Unpack[TorchOptions],
    ) -> None:
        if not isinstance(transformation, optax.GradientTransformation):
            raise TypeError(f"Expected an Optax transformation such as optax.adam(1e-3), not {transformation!r}.")
        self._transformation = transformation
        self._known: dict[object, StateTree] = {}
        # Without the key, groups are those of distributed checkpoints that have none.
        decay = {"weight_decay": weight_decay} if parsed("weight_decay", weight_decay) else {}
        super().__init__(params, {"lr": lr, **decay}, options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_transformation": self._transformation, "_known": {}}

    def step(self, closure: Callable[[], Any] | None = None, **extra: Number) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does.

        Args:
            closure: As in torch.
            **extra: Numbers for the transformation's `update`, such as `value=loss`.
        """
        loss = evaluate(closure)
        self._refresh()
        with together():
            self._step(extra)
        return loss

    def summary(self) -> Summary:
        """The format and size of each trainable parameter's state, and why any is wider than asked."""
        self._refresh()
        flats = [tree.flat for _, tree in self._cohorts(self.param_groups, self.state)]
        return summary([flat.structure.unflatten(spec.struct for spec in flat.specs) for flat in flats])

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self, extra: dict[str, Number]) -> None:
        launch.check_process()
        jobs, written = [], []
        groups = [x for x in self.param_groups if _has_gradient(x) or self._dither_step(x, self.state) is not None]
        for cohort, tree in self._cohorts(groups, self.state):
            if not any(map(_has_gradient, cohort)):
                continue
            params = list(tree.params.values())
            gradients = [torch.zeros_like(x) if x.grad is None else self._gradient(x) for x in params]
            is_new = self._dither_step(cohort[0], self.state) is None
            state = self._initial(tree) if is_new else tree.tensors(self.state)
            tree.store(state, self.state)
            tensors = [*params, *state]
            # A parameter with no gradient is stepped on copies, so that it and its state stay as they are.
            for position, owner in enumerate([*params, *tree.followed]):
                if owner is not None and owner.grad is None:
                    tensors[position] = tensors[position].clone()
            numbers = [*(x for group in cohort for x in _numbers(group)), *map(float, extra.values())]
            routine = tree.flat.routine(tuple(x.dtype for x in gradients), len(numbers), params[0].device, tuple(extra))
            jobs.append(launch.Job.of(routine, tensors + gradients, numbers))
            written += [param for param in params if param.grad is not None]
        mark_written(written)
        launch.run(jobs)

    def _initial(self, tree: StateTree) -> list[torch.Tensor]:
        return tree.flat.initial(tree.params, tree.owners, [self._roster[owner].offload for owner in tree.owners])

    def _check_group(self, group: Group) -> None:
        _numbers(group)
        if any(map(is_flattened, group["params"])):
            raise ValueError("Optimizer needs whole parameters, and FSDP1 keeps flat slices of them. Use FSDP2.")

    def _saved(self, dequantize: bool) -> States:
        if dequantize:
            raise ValueError("Optimizer has no namesake in torch.optim, so its state dict cannot be dequantized.")
        if not any(self.state.values()):
            return {}
        # Distributed checkpoints expect an entry for each trainable parameter.
        trainable = (param for group in self.param_groups for param in group["params"] if param.requires_grad)
        states = {param: dict(self.state.get(param, {})) for param in trainable}
        waiting = [group for group in self.param_groups if self._dither_step(group, self.state) is None]
        for _, tree in self._cohorts(waiting, self.state):
            tree.store(self._initial(tree), states)
        return states

    def _loaded(self, groups: list[Group], states: States, convert: bool) -> States:
        if states and not any(map(tree_part, states.values())):
            raise ValueError("Optimizer loads only its own state dicts. The named classes load other libraries'.")
        loaded = {
            param: copied({key: x for key, x in state.items() if not is_of_tree(key)}, param)
            for param, state in states.items()
        }
        started = [group for group in groups if any(tree_part(states.get(param)) for param in group["params"])]
        for _, tree in self._cohorts(started, states):
            tensors = tree.converted(states, from_any_options=convert or self.converts_options) or tree.tensors(states)
            tree.store([placed(x, y, self._roster[y].offload) for x, y in zip(tensors, tree.owners)], loaded)
        return loaded

    def _cohorts(self, groups: list[Group], states: States) -> list[tuple[list[Group], StateTree]]:
        """The groups that are one tree to the transformation: those whose kernels and shared state are alike."""
        alike = collections.defaultdict(list)
        for group in groups:
            if params := self._trained(group, states):
                asked = self._roster[next(iter(params.values()))].asked
                kernels = asked.block_size, asked.weight_rounding, asked.implementation
                alike[self._dither_step(group, states), kernels].append(group)
        cohorts = []
        for (dither_step, _), cohort in alike.items():
            tree = self._tree(cohort, states)
            if dither_step is None or tree.is_shared_in(states):
                cohorts.append((cohort, tree))
            else:
                cohorts += [([group], self._tree([group], states)) for group in cohort]
        return cohorts

    def _dither_step(self, group: Group, states: States) -> int | None:
        """How many steps the group has taken, or None if it has no state."""
        for param in group["params"]:
            for key, value in tree_part(states.get(param)).items():
                if key.endswith(DITHER) and isinstance(value, torch.Tensor):
                    return int(value)
        return None

    def _trained(self, group: Group, states: States) -> ByName:
        """The group's parameters that are trained or have been."""
        return {
            self._roster[param].name: param
            for param in group["params"]
            if not is_lazy(param) and param.numel()
            if param.requires_grad or param.grad is not None or tree_part(states.get(param))
        }

    def _tree(self, cohort: list[Group], states: States) -> StateTree:
        by_group = [self._trained(group, states) for group in cohort]
        decays = any(group.get("weight_decay") for group in cohort)
        traits = (tuple((id(x), x.shape, x.dtype, self._roster[x]) for x in params.values()) for params in by_group)
        key = decays, *traits
        if key not in self._known:
            self._known[key] = StateTree(by_group, self._flat(cohort, by_group, decays))
        return self._known[key]

    def _flat(self, cohort: list[Group], by_group: list[ByName], decays: bool) -> FlatState:
        params = {name: param for group in by_group for name, param in group.items()}
        if len(params) < sum(map(len, by_group)):
            raise ValueError("Two parameters have one name, since others were removed. Make the optimizer anew.")
        for name, param in params.items():
            if self._roster[param].axes != param.ndim:
                raise ValueError(f"Optimizer needs whole parameters, but {name!r} is a flat slice, as DeepSpeed makes.")
        specs = {name: Spec.of(param) for name, param in params.items()}
        settings = {name: self._roster[param].setting(param) for name, param in params.items()}
        common = next(iter(settings.values()))
        rounding = common.weight_rounding or "stochastic"
        with on_host(), precision(specs.values()):
            state = jax.eval_shape(self._transformation.init, {name: spec.struct for name, spec in specs.items()})
        is_quantized = holds_quantized(state)
        for option in {*self._roster.options, *(key for group in cohort for key in group)}.intersection(OPTIONS):
            if is_quantized and option not in ("offload", "weight_rounding"):
                raise ValueError(f"The transformation is quantized already. Give {option} to it, not to Optimizer.")
        labels = {name: setting.label for name, setting in settings.items()}
        exact = {name: setting.exact for name, setting in settings.items()}
        group_of = {name: number for number, group in enumerate(by_group) for name in group}

        def build(numbers: Sequence[ArrayLike], platform: str) -> optax.GradientTransformation:
            rule = optax.chain(self._transformation, _scale_and_decay(group_of, numbers, decays))
            if is_quantized:
                return optax.chain(rule, round_weights(rounding))
            return quantize(
                rule,
                bits=lambda _: labels,
                full_precision=exact,
                min_size=0,
                block_size=common.block_size,
                weight_rounding=rounding,
                implementation=common.implementation,
            )

        return FlatState(build([1.0] * 2 * len(cohort), ""), build, specs)


def _has_gradient(group: Group) -> bool:
    return any(param.grad is not None for param in group["params"])


def _numbers(group: Group) -> tuple[float, float]:
    return number("lr", group["lr"]), number("weight_decay", group.get("weight_decay", 0))


def _scale_and_decay(
    group_of: dict[str, int], numbers: Sequence[ArrayLike], decays: bool
) -> optax.GradientTransformation:
    """`numbers` begin with each group's `_numbers` in turn."""

    def change(updates: dict[str, jax.Array], params: dict[str, jax.Array]) -> dict[str, ArrayLike]:
        changed: dict[str, ArrayLike] = {}
        for name, update in updates.items():
            lr, decay = numbers[2 * group_of[name]], numbers[2 * group_of[name] + 1]
            changed[name] = lr * (update - decay * params[name] if decays else update)
        return changed

    return optax.stateless(change)
