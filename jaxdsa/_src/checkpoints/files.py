"""A checkpoint's files: finding them, and reading single tensors."""

import collections
import contextlib
import functools
import json
import math
import os
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


class Entry(NamedTuple):
    """Where a tensor's bytes are. safetensors itself gives NumPy no 8-bit floats."""

    file: pathlib.Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        values = np.fromfile(self.file, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)

    def part(self, first: int, count: int) -> "Entry":
        """Some rows."""
        offset = self.offset + first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._replace(offset=offset, shape=(count, *self.shape[1:]))


def draft_of(file: pathlib.Path) -> pathlib.Path:
    return file.with_name(f".{file.name}.new")


def is_unfinished(folder: pathlib.Path) -> bool:
    """While a save swaps several shards, the config has a draft's name, so that nothing loads."""
    return os.path.lexists(draft_of(folder / "config.json"))


class Checkpoint:
    """Opens, and from the hub downloads, only the files that are asked for."""

    def __init__(self, name: str, find: Callable[[str], pathlib.Path]) -> None:
        self.name, self._find = name, find
        self._header = functools.cache(_read_header)

    @classmethod
    def in_folder(cls, folder: pathlib.Path) -> "Checkpoint":
        if is_unfinished(folder):
            raise ValueError(
                f"A save to {folder} was killed as it swapped its files. To finish it, rename "
                "each .NAME.new there to NAME, or save any layer there again."
            )
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} is not a folder with a config.json.")
        return cls(str(folder), folder.absolute().joinpath)

    @classmethod
    def in_folder_or_on_hub(
        cls, source: str | os.PathLike[str], revision: str | None
    ) -> "Checkpoint":
        named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        if not named or os.path.exists(source):
            if revision is not None:
                raise ValueError(f"revision is for a model on the hub, and {source} is a folder.")
            return cls.in_folder(pathlib.Path(source).expanduser())
        return cls(str(source), _downloader(str(source), revision))

    @functools.cached_property
    def commit(self) -> str | None:
        """Of a model on the hub, whose snapshots are named after it."""
        return None if os.path.exists(self.name) else self._find("config.json").parent.name

    def file(self, name: str) -> pathlib.Path:
        """It may not exist."""
        return self._find(name)

    def read_json(self, name: str) -> dict[str, Any]:
        with self.blaming(name):
            content = json.loads(self._find(name).read_bytes())
            if not isinstance(content, dict):
                raise ValueError("It must hold a JSON object.")
        return content

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Errors in what a file says come to name the file."""
        try:
            yield
        except KeyError as missing:
            raise ValueError(f"{self.name}/{name}: The field {missing} is missing.") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.name}/{name}: {error}") from None

    @functools.cached_property
    def shards(self) -> Mapping[str, list[str]]:
        """The files that hold each tensor. As in transformers, a single file outranks an index."""
        if not self._find(_SINGLE).exists() and self._find(_INDEX).exists():
            index = self.read_json(_INDEX)
            with self.blaming(_INDEX):
                return {name: [_shard_name(file)] for name, file in index["weight_map"].items()}
        shards = collections.defaultdict(list)
        for path in sorted(self._find("config.json").parent.glob("[!.]*.safetensors")):
            for name in self._header(path):
                shards[name].append(path.name)
        if not shards:
            raise ValueError(f"{self.name} has no *.safetensors file. No other format is read.")
        return dict(shards)

    def entry(self, *names: str) -> tuple[str, Entry] | None:
        """The one of `names` that is stored, if any is."""
        found = [(name, shard) for name in names for shard in self.shards.get(name, [])]
        if len(found) > 1:
            places = " and ".join(f"{name} in {shard}" for name, shard in found)
            raise ValueError(f"{self.name} holds one tensor twice: {places}.")
        if not found:
            return None
        name, path = found[0][0], self._find(found[0][1])
        if not path.is_file() or name not in self._header(path):
            raise ValueError(f"{_INDEX} puts {name} in {path}, but it is not there.")
        described = self._header(path)[name]
        if described["dtype"] not in _TYPES:
            raise ValueError(
                f"{path}: {name} is stored as {described['dtype']}. Dequantise it first."
            )
        dtype = np.dtype(_TYPES[described["dtype"]])
        return name, Entry(path, described["start"], tuple(described["shape"]), dtype)


def _shard_name(name: str) -> str:
    if not re.fullmatch(r"[^/\\:]+\.safetensors", name):
        raise ValueError(f"A shard must be a *.safetensors file in the same folder, got {name!r}.")
    return name


def _read_header(path: pathlib.Path) -> dict[str, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:  # It checks every offset.
            names = file.keys()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}.") from None
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    return {
        name: header[name] | {"start": data + header[name]["data_offsets"][0]} for name in names
    }


def _downloader(model: str, revision: str | None) -> Callable[[str], pathlib.Path]:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError(
            f"There is no folder {model}. To download a model by name, install huggingface_hub."
        ) from None
    failures = OSError, errors.EntryNotFoundError
    try:
        snapshot = pathlib.Path(hf_hub_download(model, "config.json", revision=revision)).parent
    except failures as error:
        raise ValueError(
            f"There is no folder {model}, and the hub did not give it: {_cause_of(error)}"
        ) from error

    def find(name: str) -> pathlib.Path:
        try:
            # A snapshot is named after its commit, so all files come from the same one.
            hf_hub_download(model, name, revision=snapshot.name)
        except failures as error:
            # The hub raises the local kind, a subclass, whenever it could not ask.
            absent = isinstance(error, errors.EntryNotFoundError) and not isinstance(
                error, errors.LocalEntryNotFoundError
            )
            response = getattr(error.__cause__, "response", None)  # A mirror may send a bare 404.
            absent |= getattr(response, "status_code", None) == 404
            if not absent and not (name == _SINGLE and find(_INDEX).exists()):
                message = f"The hub did not give {model}/{name}: {_cause_of(error)}"
                raise ValueError(message) from error
        return snapshot / name

    return find


def _cause_of(error: BaseException) -> str:
    """On one line. The hub words a refusal or an outage as a file that it cannot find."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and offline mode is on (HF_HUB_OFFLINE)."
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    return " ".join(f"{type(error).__name__}: {error}".split())
