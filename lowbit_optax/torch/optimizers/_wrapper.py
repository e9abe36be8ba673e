"""Any Optax transformation as a torch optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import optax
import torch
from torch.optim.optimizer import ParamsT

from ... import trees
from ...reports import Summary, summary
from ...transforms import holds_quantized, quantize, round_weights
from .._tensors import Spec
from ..launch import _jobs
from ..launch._host import on_host, together
from ..state import _replanned
from ..state._options import OPTIONS
from ..state._plan import FlatState, placed
from ._base import Base, Group, State, checked, evaluate, mark_written, naming


class Optimizer(Base):
    """Any Optax transformation as a torch optimizer, with its state in few bits.

    The transformation sees each group as one dict from names to weights, so masks and norms work as they do in Optax.
    Each group has a state of its own, and a global norm is the norm of one group.

    Args:
        params: Tensors, the pairs of `model.named_parameters()`, or groups of either.
        transformation: A whole optimizer, such as `optax.adabelief(1e-3)`. If any of its state is quantized already,
            it is left as it is, and the options that choose formats are refused.
        lr: A factor on its updates, for torch's schedulers to write.
        **options: As for `AdamW`.

    Example:
        >>> import optax, torch, lowbit_optax.torch as lowbit
        >>> model = torch.nn.Linear(128, 64)
        >>> optimizer = lowbit.Optimizer(model.named_parameters(), optax.adabelief(1e-3), bits=4)
    """

    def __init__(
        self, params: ParamsT, transformation: optax.GradientTransformation, lr: Any = 1.0, **options: Any
    ) -> None:
        if not isinstance(transformation, optax.GradientTransformation):
            raise TypeError(f"Expected an Optax transformation such as optax.adam(1e-3), not {transformation!r}.")
        self._transformation = transformation
        self._known: dict[Any, _Tree] = {}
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
            jobs.append(_jobs.Job.of(routine, tensors + gradients, numbers))
            written += [param for param in params if param.grad is not None]
        mark_written(written)
        _jobs.run(jobs)

    def _store(self, tree: "_Tree", tensors: list[torch.Tensor]) -> None:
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

    def _tree(self, group: Group, states: dict[torch.Tensor, State]) -> "_Tree | None":
        """The group's parameters that are trained or have been, if there are any."""
        params = {
            self._entries[param].name: param
            for param in group["params"]
            if param.numel() and (param.requires_grad or param.grad is not None or states.get(param))
        }
        key = tuple((id(param), param.shape, param.dtype, self._entries[param]) for param in params.values())
        if params and key not in self._known:
            self._known[key] = _Tree(params, self._plan(group, params))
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


class _Tree:
    """Which parameter's state holds each array of a group's Optax state.

    Attributes:
        followed: For each array, the parameter that it belongs to, or None if it is the whole group's.
        places: For each array, the parameter that holds it and its key there. The first holds the group's.
    """

    def __init__(self, params: dict[str, torch.Tensor], plan: FlatState) -> None:
        self.params, self.plan = params, plan
        self.followed: list[torch.Tensor | None] = []
        self.places: list[tuple[torch.Tensor, str]] = []
        for keys, _ in jax.tree.leaves_with_path(plan.structure.unflatten(range(len(plan.specs)))):
            own = next((key for key in keys if isinstance(key, jax.tree_util.DictKey) and key.key in params), None)
            self.followed.append(None if own is None else params[own.key])
            owner = next(iter(params.values())) if own is None else params[own.key]
            self.places.append((owner, trees.name(tuple(key for key in keys if key is not own))))
        self._specs: dict[torch.Tensor, dict[str, Spec]] = {param: {} for param in params.values()}
        for (owner, key), spec in zip(self.places, plan.specs):
            self._specs[owner][key] = spec

    def replanned(self, states: dict[torch.Tensor, State]) -> list[torch.Tensor] | None:
        """The arrays converted, if they were saved under the same options in other formats."""
        saved = {param: states.get(param, {}) for param in self.params.values()}
        if all(_replanned.formats(saved[param]) == _replanned.formats(specs) for param, specs in self._specs.items()):
            return None
        plain = {}
        for name, param in self.params.items():
            with naming(name):
                if not _replanned.has_options_of(self.plan, name, saved[param]):
                    return None
                plain[param] = _replanned.decoded(saved[param], param)
            if plain[param].keys() != self._specs[param].keys() - _replanned.formats(self._specs[param]):
                return None
        return _replanned.encoded(self.plan, [plain[owner].get(key) for owner, key in self.places])

    def tensors(self, states: dict[torch.Tensor, State]) -> list[torch.Tensor]:
        """The arrays of the Optax state, once each parameter's state is seen to have just those."""
        for name, param in self.params.items():
            state, specs = states.get(param, {}), self._specs[param]
            with naming(name):
                if specs and not state:
                    raise ValueError("It has none, and its group has. Add what you unfreeze with add_param_group.")
                for key in sorted(state.keys() ^ specs.keys()):
                    raise ValueError(f"{key!r} is {'missing' if key in specs else 'not kept by this optimizer'}.")
                for key, spec in specs.items():
                    spec.check(state[key], repr(key))
        return [states[owner][key] for owner, key in self.places]
