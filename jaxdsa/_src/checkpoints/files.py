"""A checkpoint's files: finding them, and reading and replacing single tensors."""

import collections
import contextlib
import functools
import json
import math
import os
import pathlib
import re
import shutil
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


class Checkpoint:
    """Opens, and from the hub downloads, only the files that are asked for."""

    def __init__(self, name: str, find: Callable[[str], pathlib.Path]) -> None:
        self.name, self._find = name, find
        self._header = functools.cache(_read_header)

    @classmethod
    def in_folder(cls, folder: pathlib.Path) -> "Checkpoint":
        if not (folder / "config.json").is_file():
            raise ValueError(f"{folder} is not a folder with a config.json.")
        return cls(str(folder), folder.joinpath)

    @classmethod
    def in_folder_or_on_hub(cls, source: str | os.PathLike[str]) -> "Checkpoint":
        named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        if not named or os.path.exists(source):
            return cls.in_folder(pathlib.Path(source).expanduser())
        return cls(str(source), _downloader(str(source)))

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


def replace_tensors(values: Mapping[Entry, np.ndarray]) -> None:
    """Changes copies of the shards, then renames them: links and an interrupted run do no harm."""
    copies = {entry.file: entry.file.with_name(f".{entry.file.name}.new") for entry in values}
    try:
        for file, copy in copies.items():
            shutil.copyfile(file, copy)
        for entry, value in values.items():
            with copies[entry.file].open("r+b") as stream:
                stream.seek(entry.offset)
                stream.write(value.astype(entry.dtype).tobytes())
                stream.flush()
                os.fsync(stream.fileno())
        for file, copy in copies.items():
            copy.replace(file)
    finally:
        for copy in copies.values():
            copy.unlink(missing_ok=True)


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


def _downloader(model: str) -> Callable[[str], pathlib.Path]:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise ValueError(
            f"There is no folder {model}. To download a model by name, install huggingface_hub."
        ) from None
    try:
        snapshot = pathlib.Path(hub.hf_hub_download(model, "config.json")).parent
    except (OSError, hub.errors.EntryNotFoundError) as error:
        raise ValueError(
            f"There is no folder {model}, and the hub did not give it: {error}"
        ) from error

    def find(name: str) -> pathlib.Path:
        # A snapshot is named after its commit, so all files come from the same one.
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(model, name, revision=snapshot.name)
        return snapshot / name

    return find
