"""Finding chat templates: in a file, in a folder or on the hub."""

import json
import os
import pathlib
from collections.abc import Callable, Mapping

from jaxdsa._src.checkpoints.files import Checkpoint

_NAMED = "additional_chat_templates"


def read_chat_templates(source: str | os.PathLike[str]) -> dict[str, str]:
    """Jinja by name, of which "default" is the main one.

    Args:
      source: A file of Jinja, a JSON file with a "chat_template", a folder of a tokenizer's files,
        or a model's name on the hub.
    """
    path = pathlib.Path(source).expanduser()
    if path.is_file():
        templates = _in_json(path) if path.suffix == ".json" else {"default": _text_of(path)}
    elif path.is_dir():
        templates = templates_among(path.joinpath)
    elif path.suffix in (".jinja", ".jinja2", ".j2", ".json"):
        raise ValueError(f"There is no file {source}, which should hold the chat template.")
    else:
        templates = templates_among(Checkpoint.in_folder_or_on_hub(source, None).file)
    if not any(template.strip() for template in templates.values()):
        raise ValueError(f"{source} has no chat template.")
    return templates


def by_name(templates: object, where: str) -> dict[str, str]:
    """From any of the forms that transformers has: none, one, a mapping or a list."""
    if not templates:
        return {}
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {entry.get("name"): entry.get("template") for entry in templates}
    if isinstance(templates, Mapping):
        names_and_texts = [*templates, *templates.values()]
        if all(isinstance(text, str) for text in names_and_texts):
            return dict(templates)
    raise ValueError(f"{where}: a chat template must be text, or several texts with their names.")


def templates_among(find: Callable[[str], pathlib.Path]) -> dict[str, str]:
    """As in transformers, files of Jinja outrank what the JSON files hold."""
    # The hub downloads only what is asked for, and this is the one name that training uses.
    folder = find(f"{_NAMED}/tool_use.jinja").parent
    templates = {path.stem: _text_of(path) for path in sorted(folder.glob("*.jinja"))}
    if (main := find("chat_template.jinja")).is_file():
        templates["default"] = _text_of(main)
    for name in "tokenizer_config.json", "chat_template.json":
        if not templates and (path := find(name)).is_file():
            templates = _in_json(path)
    return templates


def _in_json(path: pathlib.Path) -> dict[str, str]:
    text = _text_of(path)
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return by_name(fields.get("chat_template") if isinstance(fields, dict) else None, str(path))


def _text_of(path: pathlib.Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {error}") from None
