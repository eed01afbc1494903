"""The packages that only some features need."""

import importlib.util


def check_installed(purpose: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ValueError(f"{purpose} needs {missing[0]}: pip install 'jaxdsa[{extra}]'")
