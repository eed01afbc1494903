"""The kinds of value that options take. A script, a TOML file and the flags share these checks."""

import dataclasses
import math
import numbers
import os
import pathlib
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token, convert

from jaxdsa._src.base.checks import check_choice

LARGEST_COUNT = 2**31 - 1


def _count_or_zero(flag: str, value: object, lowest: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{flag} must be a whole number, got {value!r}.")
    if not lowest <= int(value) <= LARGEST_COUNT:
        raise ValueError(f"{flag} must be from {lowest} to {LARGEST_COUNT}, got {value}.")
    return int(value)


def _count(flag: str, value: object) -> int:
    return _count_or_zero(flag, value, lowest=1)


def _positive_or_zero(flag: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{flag} must be a number, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{flag} must be finite and not negative, got {value}.")
    return float(value)


def _positive(flag: str, value: object) -> float:
    if (number := _positive_or_zero(flag, value)) == 0:
        raise ValueError(f"{flag} must be positive, got {value}.")
    return number


def _text(flag: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError(f"{flag} must be text that is not empty, got {value!r}.")
    return str(value)


def _file(flag: str, value: object) -> pathlib.Path:
    return pathlib.Path(os.path.expanduser(_text(flag, value)))


def as_folder(flag: str, value: object) -> pathlib.Path:
    # An unset shell variable would mean the current folder, and "gs://..." a folder named "gs:".
    if value == "" or "://" in str(value):
        raise ValueError(f"{flag} must be the path of a folder, got {value!r}.")
    return _file(flag, value)


def _parse_whole_number(_: type, tokens: Sequence[Token]) -> int:
    """Cyclopts would round a fraction."""
    try:
        return int(tokens[0].value)
    except ValueError:
        raise ValueError(f"{tokens[0].value!r} is not a whole number.") from None


def _parse_list(kind: type, tokens: Sequence[Token]) -> object:
    return convert(kind, [part for token in tokens for part in token.value.split(",")])


_WHOLE = Parameter(converter=_parse_whole_number)
AT_COMMAS = Parameter(converter=_parse_list, allow_repeating=False)

# Each type comes with the function that checks a value, and gives it in its standard form.
Count = Annotated[int, _count, _WHOLE]
CountOrZero = Annotated[int, _count_or_zero, _WHOLE]
Positive = Annotated[float, _positive]
PositiveOrZero = Annotated[float, _positive_or_zero]
File = Annotated[str | pathlib.Path, _file]
Folder = Annotated[str | pathlib.Path, as_folder]


def flag_of(name: str) -> str:
    return "--from" if name == "source" else f"--{name.replace('_', '-')}"


def checked(name: str, value: object, kind: object) -> object:
    """The value of an option in its standard form, if it is one of this type."""
    return _checked(flag_of(name), value, kind)


def check_options(options: Any) -> None:
    """Checks each field of a frozen dataclass against its type. Lists become tuples."""
    for field in dataclasses.fields(options):
        value = checked(field.name, getattr(options, field.name), field.type)
        object.__setattr__(options, field.name, value)


def _checked(flag: str, value: object, kind: object) -> object:
    form, parts = typing.get_origin(kind), typing.get_args(kind)
    if form is Annotated:
        check = parts[1]
        if isinstance(check, types.FunctionType):
            return check(flag, value)
        return _checked(flag, value, parts[0])
    if form in (typing.Union, types.UnionType):  # Each of them is some type, or None.
        return None if value is None else _checked(flag, value, parts[0])
    if form is Sequence:
        if value is None:
            return ()
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(flag, one, parts[0]) for one in values)
    if form is Literal:
        check_choice(flag, value, parts)
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{flag} must be true or false, got {value!r}.")
        return value
    return _text(flag, value)
