"""The parts of an optimizer's state dict."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

# Users and other libraries put what they like in both.
Group = dict[str, Any]
State = dict[str, Any]


def saved_parts(saved: Mapping[str, Any]) -> tuple[list[Group], Mapping[Any, State]]:
    """The groups of a state dict, and its states by the keys that the groups list."""
    groups, states = saved.get("param_groups"), saved.get("state")
    if not isinstance(groups, list | tuple) or not isinstance(states, Mapping):
        raise ValueError(f"An optimizer's state dict has 'state' and 'param_groups'. This has {list(saved)[:5]}.")
    if not all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in groups):
        raise ValueError("The state dict is damaged: each of its param_groups must be a dict that lists 'params'.")
    listed = {key for group in groups for key in group["params"]}
    for key, state in states.items():
        if key in listed and not isinstance(state, Mapping):
            raise ValueError(f"The state dict is damaged: state[{key!r}] is a {type(state).__name__}, not a dict.")
    return list(groups), states


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Says whose state an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The state of {name!r} does not fit. {error}") from None
