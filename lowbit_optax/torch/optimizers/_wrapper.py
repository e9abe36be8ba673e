"""Any Optax transformation as a torch optimizer."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import optax
import torch
from torch.optim.optimizer import ParamsT

from ...reports import Summary, summary
from ...transforms import holds_quantized, quantize, round_weights
from .. import launch
from .._tensors import Spec
from ..launch import on_host, together
from ..state import OPTIONS, FlatState, Group, State, StateTree, placed
from ._base import Base, checked, evaluate, mark_written
from ._types import Number, TorchOptions


class Optimizer(Base):
    """Any Optax transformation as a torch optimizer, with its state in few bits.

    The transformation sees each group as one dict from names to weights, so masks and norms work as they do in Optax.
    Each group has a state of its own, and a global norm is the norm of one group.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either.
        transformation: A whole optimizer, such as `optax.adabelief(1e-3)`. If any of its state is quantized already,
            it is left as it is, and the options that choose formats are refused.
        lr: A factor on its updates, for torch's schedulers to write.
        **options: Those of `AdamW`.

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
        **options: Unpack[TorchOptions],
    ) -> None:
        if not isinstance(transformation, optax.GradientTransformation):
            raise TypeError(f"Expected an Optax transformation such as optax.adam(1e-3), not {transformation!r}.")
        self._transformation = transformation
        self._known: dict[Any, StateTree] = {}
        super().__init__(params, {"lr": lr}, options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_transformation": self._transformation, "_known": {}}

    def step(self, closure: Callable[[], Any] | None = None, **extra: Any) -> Any:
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
        plans = [tree.plan for group in self.param_groups if (tree := self._tree(group, self.state))]
        return summary([plan.structure.unflatten(spec.struct for spec in plan.specs) for plan in plans])

    @torch.compiler.disable
    @torch.no_grad()
    def _step(self, extra: dict[str, Any]) -> None:
        jobs, written = [], []
        for group in self.param_groups:
            if all(param.grad is None for param in group["params"]) or not (tree := self._tree(group, self.state)):
                continue
            params = list(tree.params.values())
            gradients = [torch.zeros_like(x) if x.grad is None else self._gradient(x) for x in params]
            if not any(self.state.get(param) for param in params):
                offload = self._entries[params[0]].offload
                self._store(tree, tree.plan.initial(tree.params, [owner for owner, _ in tree.places], offload))
            tensors = [*params, *tree.tensors(self.state)]
            # A parameter with no gradient is stepped on copies, so that it and its state stay as they are.
            for position, owner in enumerate([*params, *tree.followed]):
                if owner is not None and owner.grad is None:
                    tensors[position] = tensors[position].clone()
            numbers = [*checked("lr", group["lr"]), *map(float, extra.values())]
            routine = tree.plan.routine(tuple(x.dtype for x in gradients), len(numbers), params[0].device, tuple(extra))
            jobs.append(launch.Job.of(routine, tensors + gradients, numbers))
            written += [param for param in params if param.grad is not None]
        mark_written(written)
        launch.run(jobs)

    def _store(self, tree: StateTree, tensors: list[torch.Tensor]) -> None:
        for (owner, key), tensor in zip(tree.places, tensors):
            self.state[owner][key] = tensor

    def _check_group(self, group: Group) -> None:
        checked("lr", group["lr"])

    def _read(self, groups: list[Group], states: dict[torch.Tensor, State], convert: bool) -> Callable[[], None]:
        if convert:
            raise ValueError("Optimizer loads only states of the same transformation and options. It cannot convert.")
        loaded = []
        for group in groups:
            if any(param in states for param in group["params"]) and (tree := self._tree(group, states)):
                pairs = zip(tree.replanned(states) or tree.tensors(states), tree.places)
                loaded.append((tree, [placed(x, owner, self._entries[owner].offload) for x, (owner, _) in pairs]))

        def install() -> None:
            for tree, tensors in loaded:
                self._store(tree, tensors)

        return install

    def _tree(self, group: Group, states: dict[torch.Tensor, State]) -> StateTree | None:
        """The group's parameters that are trained or have been, if there are any."""
        params = {
            self._entries[param].name: param
            for param in group["params"]
            if param.numel() and (param.requires_grad or param.grad is not None or states.get(param))
        }
        key = tuple((id(param), param.shape, param.dtype, self._entries[param]) for param in params.values())
        if params and key not in self._known:
            self._known[key] = StateTree(params, self._plan(group, params))
        return self._known.get(key)

    def _plan(self, group: Group, params: dict[str, torch.Tensor]) -> FlatState:
        specs = {name: Spec.of(param) for name, param in params.items()}
        settings = {name: self._entries[param].setting for name, param in params.items()}
        common = next(iter(settings.values()))
        rounding = common.weight_rounding or "stochastic"
        with on_host():
            state = jax.eval_shape(self._transformation.init, {name: spec.struct for name, spec in specs.items()})
        is_quantized = holds_quantized(state)
        for option in OPTIONS if is_quantized else ():
            if option not in ("offload", "weight_rounding") and (option in group or option in self._options):
                raise ValueError(f"The transformation is quantized already. Give {option} to it, not to Optimizer.")
        labels = {name: setting.label for name, setting in settings.items()}
        exact = {name: setting.exact for name, setting in settings.items()}

        def build(numbers: Any, platform: str) -> optax.GradientTransformation:
            rule = optax.chain(self._transformation, optax.scale(numbers[0]))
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

        return FlatState(build([1.0], ""), build, specs)
