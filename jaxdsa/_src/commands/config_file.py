"""`--config FILE`: options from a TOML file, whose keys are the fields of `Config`."""

import dataclasses
import pathlib
import tomllib
from typing import Annotated

import cyclopts

from jaxdsa._src.training.config import Config
from jaxdsa._src.training.options import flag_of

ConfigFile = Annotated[
    pathlib.Path | None,
    cyclopts.Parameter(
        name="--config",
        help="A TOML file with options, as in seq_len = 4096. Flags override it.",
    ),
]


def fill_from_config_file(
    app: cyclopts.App, commands: tuple[str, ...], arguments: cyclopts.ArgumentCollection
) -> None:
    """Cyclopts calls this after it has matched the flags, and keeps the values that they gave."""
    typed = {argument.name: argument.tokens for argument in arguments if argument.tokens}
    if "--config" not in typed:
        return
    path = pathlib.Path(typed["--config"][0].value).expanduser()
    options = _read(path)
    if "--steps" in typed or "--epochs" in typed:  # They are two ways to say one thing.
        options.pop("steps", None)
        options.pop("epochs", None)
    by_flag = {flag_of(name).removeprefix("--"): value for name, value in options.items()}
    source = cyclopts.config.Dict(by_flag, source=str(path), use_commands_as_keys=False)
    source(app, commands, arguments)


def _read(path: pathlib.Path) -> dict[str, object]:
    try:
        options = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a TOML file in UTF-8: {error}") from None
    names = [field.name for field in dataclasses.fields(Config)]
    for name in options:
        if name not in names:
            raise ValueError(
                f"{path}: {name!r} is no option. The keys are the flags' names with underscores, "
                "outside any table; --from is 'source', and the files are 'files'."
            )
    return options
