"""Checks of arguments, with errors that give the values seen and the fix."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_KINDS = {"float": jnp.floating, "integer": jnp.integer, "any": jnp.generic}
_checks_traced_values = jax.make_user_context(default_value=False)
_found_while_running: list[str] = []


class Shapes:
    """Checks arrays against patterns such as "B T H D", in which equal letters are equal sizes."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, str]] = {}

    def check(self, name: str, array: Any, pattern: str, kind: str = "float") -> None:
        letters = pattern.split()
        wanted = f"[{', '.join(letters)}]"
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise ValueError(f"{name} must be an array {wanted}, got {type(array).__name__}.")
        shape = tuple(array.shape)
        if len(shape) != len(letters) or 0 in shape:
            raise ValueError(f"{name} must have shape {wanted}, with no empty axis; got {shape}.")
        if not jnp.issubdtype(array.dtype, _KINDS[kind]):
            raise ValueError(
                f"{name} must have some {kind} type, got {array.dtype}. Cast it first."
            )
        for letter, size in zip(letters, shape, strict=True):
            known, source = self._seen.setdefault(letter, (size, f"{name} has shape {shape}"))
            if size != known:
                raise ValueError(
                    f"{name} must have shape {wanted} with {letter} = {known}, "
                    f"since {source}; got {shape}."
                )


def check_same_dtype(**arrays: Any) -> None:
    if len({array.dtype for array in arrays.values()}) > 1:
        seen = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise ValueError(f"{' and '.join(arrays)} must have one type, but {seen}. Cast one.")


def check_groups(heads: int, key_heads: int, name: str) -> None:
    if heads % key_heads:
        raise ValueError(f"{name} must divide the query's {heads} heads, got {key_heads}.")


def check_integer(name: str, value: Any, minimum: int | None = 1) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ValueError(f"{name} must be a Python integer{bound}, got {value!r}.")
    return int(value)


def check_positive(name: str, value: Any) -> float:
    known = not isinstance(value, jax.core.Tracer | str | bool | None) and np.ndim(value) == 0
    if not (known and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive Python number, not traced; got {value!r}.")
    return float(value)


def check_sizes(config: Any, *may_be_zero: str) -> None:
    """Every `int` and `float` field of a dataclass must be positive."""
    for field in dataclasses.fields(config):
        if field.name in may_be_zero:
            check_integer(field.name, getattr(config, field.name), minimum=0)
        elif field.type in (int, float):
            check = check_integer if field.type is int else check_positive
            check(field.name, getattr(config, field.name))


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(
        value is choice or (isinstance(value, str | int) and value == choice) for choice in choices
    ):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


@contextlib.contextmanager
def checking_mode() -> Iterator[None]:
    """A block in which traced segment ids, offsets and indices are checked too, as it runs.

    Leaving it waits for the devices, and raises `ValueError` for the first bad value. Jitted
    functions compile again inside it, and call the host at each check.
    """
    _found_while_running.clear()
    with _checks_traced_values(True):
        yield
    jax.effects_barrier()
    if _found_while_running:
        raise ValueError(_found_while_running[0])


def check_values(holds: Any, message: str, values: Any) -> None:
    """Raises now if the values are known. Traced ones are checked only in `checking_mode`."""

    def describe(values: Any) -> str:
        return f"{message} Got {np.array2string(np.asarray(values), threshold=40)}."

    def record(holds: Any, values: Any) -> None:
        # Raising here would stop one device, and leave the others waiting in a collective.
        if not holds and not _found_while_running:
            _found_while_running.append(describe(values))

    if not isinstance(holds, jax.core.Tracer):
        if not holds:
            raise ValueError(describe(values))
    elif _checks_traced_values.value:
        jax.debug.callback(record, holds, values)


def as_indices(indices: Any) -> jax.Array:
    """To int32, without letting a huge 64-bit index wrap round into range."""
    if indices.dtype.itemsize == 8:
        indices = indices.clip(None if indices.dtype.kind == "u" else -1, np.iinfo(np.int32).max)
    return jnp.asarray(indices.astype(np.int32))
