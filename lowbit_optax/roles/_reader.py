"""Reads a jaxpr as expressions. Calls, branches, maps and changes of shape or precision leave no mark on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .. import trees
from ._expressions import Algebra, Expression

_COPIES = {"copy", "copy_p", "pvary", "stop_gradient", "sharding_constraint", "reshard", "reshape", "squeeze", "name"}
_COPIES |= {"device_put", "optimization_barrier", "reduce_precision"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2"}
_ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "max", "min", "pow", "select_n", "clamp", "eq", "ne"}


class Reading(NamedTuple):
    """A traced function.

    Attributes:
        inputs: The trees of its arguments, with an expression for each array.
        outputs: Likewise, of its result.
        shapes: The types of its result.
        steps: Every expression in between.
        jaxpr: Its trace.
        arrays: The arguments of that, by their expressions.
    """

    inputs: Any
    outputs: Any
    shapes: Any
    steps: Sequence[Expression]
    jaxpr: core.ClosedJaxpr
    arrays: dict[Expression, Any]

    def run(self) -> Any:
        """Calls the function on the arguments that it was read with, without running its Python again."""
        return trees.with_leaves(self.shapes, core.jaxpr_as_fun(self.jaxpr)(*self.arrays.values()))


def read(function: Callable[..., Any], *args: Any, state: int | None = None) -> Reading:
    """Traces `function`. The arguments may be abstract, and `state` is the position of an optimizer's state."""
    leaves = jax.tree.leaves(args)
    positions = [i for i, leaf in enumerate(leaves) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")]

    def with_arrays(arrays: Sequence[Any]) -> Any:
        replaced = dict(zip(positions, arrays))
        return trees.with_leaves(args, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)])

    arrays = [leaves[i] for i in positions]
    jaxpr, shapes = jax.make_jaxpr(lambda *arrays: function(*with_arrays(arrays)), return_shape=True)(*arrays)
    arguments = [number for number, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    reader = _Reader()
    inputs = [reader.input(aval, arguments[i] == state) for i, aval in zip(positions, jaxpr.in_avals)]
    outputs = reader.call(jaxpr, inputs)
    return Reading(
        with_arrays(inputs),
        trees.with_leaves(shapes, outputs),
        trees.with_leaves(shapes, jaxpr.out_avals),
        list(reader.made.values()),
        jaxpr,
        dict(zip(inputs, arrays)),
    )


class _Reader(Algebra):
    def input(self, aval: Any, is_state: bool = False) -> Expression:
        if _size(aval) <= 1:
            return self.scalar(_is_boolean(aval))
        return self.test("input", (), object(), False) if _is_boolean(aval) else self.array(is_state)

    def call(self, jaxpr: Any, args: Sequence[Expression]) -> list[Expression]:
        consts = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, args, strict=True))
        values |= {var: self._constant(var.aval, array) for var, array in zip(jaxpr.constvars, consts)}

        def value(atom: Any) -> Expression:
            return self._constant(atom.aval, atom.val, True) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._equation(eqn, list(map(value, eqn.invars)))))
        return list(map(value, jaxpr.outvars))

    def _constant(self, aval: Any, array: Any, is_literal: bool = False) -> Expression:
        """A JAX array may be on a device or traced, so only literals and NumPy's arrays are looked into."""
        is_at_hand = is_literal or (_size(aval) > 1 and not isinstance(array, jax.Array))
        if not is_at_hand or not _size(aval) or not _is_real(aval):
            return self.input(aval)
        least, greatest = float(np.min(np.asarray(array))), float(np.max(np.asarray(array)))
        if least == greatest or _size(aval) == 1:
            return self.number(least)
        return self.opaque("abs", [self.input(aval)]) if least >= 0 else self.input(aval)

    def _equation(self, eqn: Any, args: list[Expression]) -> Sequence[Expression]:
        name = eqn.primitive.name
        if (name in _COPIES and eqn.params.get("dimensions") is None) or name == "squeeze":
            return args
        if name in _CALLS:
            (body,) = (x for x in map(eqn.params.get, ("jaxpr", "call_jaxpr")) if x is not None)
            return self.call(body, args)
        if name == "cond":
            results = [self.call(branch, args[1:]) for branch in eqn.params["branches"]]
            return [self.select(args[0], options) for options in zip(*results)]
        if name == "scan":
            return self._scan(eqn, args)
        if name in _ARITHMETIC:
            args = [self._stretched(x, atom.aval, eqn.outvars[0].aval) for x, atom in zip(args, eqn.invars)]
        if len(eqn.outvars) == 1 and _is_real(eqn.outvars[0].aval) and (result := self._arithmetic(eqn, args)):
            return [result]
        return self._unknown(eqn, args)

    def _arithmetic(self, eqn: Any, args: list[Expression]) -> Expression | None:
        result = eqn.outvars[0].aval
        match eqn.primitive.name, args:
            case "add" | "add_any", [x, y]:
                return self.add(x, y)
            case "sub", [x, y]:
                return self.add(x, self.negate(y))
            case "neg", [x]:
                return self.negate(x)
            case "not", [x] if _is_boolean(result):
                return self.add(self.number(1.0), self.negate(x))
            case "mul", [x, y]:
                return self.multiply(x, y)
            case "div", [x, y] if _is_float(result):
                return self.multiply(x, self.power(y, -1))
            case "square", [x]:
                return self.power(x, 2)
            case "integer_pow", [x]:
                return self.power(x, eqn.params["y"])
            case "pow", [x, y] if y.value is not None and abs(y.value) <= 8:
                return self.power(x, y.value)
            case "max" | "min", [x, y]:
                return self.extreme(eqn.primitive.name, x, y)
            case "clamp", [low, x, high]:
                return self.extreme("min", self.extreme("max", x, low), high)
            case "select_n", [which, *options]:
                return self.select(which, options)
            case "broadcast_in_dim", [x] if x.is_scalar or _is_reshape(eqn):
                return x
            case "convert_element_type", [x] if _keeps_value(eqn.invars[0].aval, result):
                return x
            # Guards against elements that are not finite, as in `nan_to_num`, do not change what a moment is.
            case "is_finite", [x] if not x.is_scalar:
                return self.number(1.0)
            case "ne", [x, y] if x is y and not x.is_scalar:
                return self.number(0.0)
            case "eq", [x, y] if not x.is_scalar and y.value in (math.inf, -math.inf):
                return self.number(0.0)
        return None

    def _stretched(self, x: Expression, aval: Any, result: Any) -> Expression:
        """Changes of shape leave no mark, so an operand that is broadcast must say along which axes."""
        if x.is_scalar or _size(aval) == _size(result):
            return x
        return self._moved(x, (aval.shape, result.shape))

    def _moved(self, x: Expression, detail: Any) -> Expression:
        return self.test("moved", [x], detail, False) if _is_mask(x) else self.opaque("broadcast_in_dim", [x], detail)

    def _scan(self, eqn: Any, args: list[Expression]) -> list[Expression]:
        """Slices go through the body as their whole arrays would. What is carried from one to the next is unknown."""
        body, outputs = eqn.params["jaxpr"], self._unknown(eqn, args)
        whole = [atom.aval.shape == inner.shape for atom, inner in zip(eqn.invars, body.in_avals)]
        carried = sum(var.aval.shape == inner.shape for var, inner in zip(eqn.outvars, body.out_avals))
        fixed = sum(whole) - carried
        shared = [x if x.is_scalar else self._moved(x, id(eqn)) for x in args[:fixed]]
        return outputs[:carried] + self.call(body, [*shared, *outputs[:carried], *args[fixed + carried :]])[carried:]

    def _unknown(self, eqn: Any, args: list[Expression]) -> list[Expression]:
        name = eqn.primitive.name
        if name == "broadcast_in_dim":
            return [self._moved(args[0], (eqn.invars[0].aval.shape, *eqn.params.items()))]
        detail = (*eqn.params.items(), *(atom.aval.shape for atom in eqn.invars))
        return [
            (self.test if _is_boolean(var.aval) else self.opaque)(name, args, (i, detail), _size(var.aval) <= 1)
            for i, var in enumerate(eqn.outvars)
        ]


def _is_mask(x: Expression) -> bool:
    return x.is_number and all(case.factor().equals(0) or case.factor().equals(1) for case in x.cases)


def _is_reshape(eqn: Any) -> bool:
    axes = list(eqn.params["broadcast_dimensions"])
    return _size(eqn.invars[0].aval) == _size(eqn.outvars[0].aval) and axes == sorted(axes)


def _keeps_value(old: Any, new: Any) -> bool:
    return _is_real(old) and (_is_float(new) or _is_boolean(old) or not (_is_float(old) or _is_boolean(new)))


def _size(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ()))


def _is_boolean(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == np.dtype(bool)


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)


def _is_real(aval: Any) -> bool:
    return _is_float(aval) or _is_boolean(aval) or (hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.integer))
