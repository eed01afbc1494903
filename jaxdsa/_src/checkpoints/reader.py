"""The weights of a whole model in its checkpoint."""

import dataclasses
import functools
import json
import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdsa._src.checkpoints import fp8
from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.inventory import Joined, Tensor, all_names, table_names, tensors_of
from jaxdsa._src.checkpoints.weights import Weight, refuse_unknown
from jaxdsa._src.layers.common.layer import names_along
from jaxdsa._src.models.choices import RouteTables
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.model import LanguageModel
from jaxdsa._src.models.tensors import Stored


@dataclasses.dataclass(frozen=True)
class Source:
    """What `save_model` needs. It is static, so `jit` may return any source that equals it."""

    config_json: str = dataclasses.field(repr=False)
    folder: pathlib.Path
    has_weights: bool
    checkpoint: Checkpoint = dataclasses.field(compare=False, repr=False)
    adds_indexers: bool = False

    def holds(self, parameter: str) -> bool:
        return self.has_weights and not self.adds(parameter)

    def adds(self, parameter: str) -> bool:
        return self.adds_indexers and ".indexer." in parameter


def arrays_of(model: LanguageModel) -> dict[str, Any]:
    return {".".join(names_along(keys)): x for keys, x in jax.tree.leaves_with_path(model)}


class Reader:
    """Finds and checks every weight of a model without adapters, before it reads any."""

    def __init__(self, source: Source, model: LanguageModel) -> None:
        whole, self._checkpoint = json.loads(source.config_json), source.checkpoint
        self.family, fields = family_and_fields(whole)
        self.block = fp8.block_size((fields | whole).get("quantization_config"))
        self._model, self._ours = model, arrays_of(model)
        tensors = tensors_of(self.family, model, self._ours)
        self.weights = [(x, self._find(x)) for x in tensors if source.holds(x.stored.parameters[0])]
        self._holding = {
            (name, x.place): (x, w) for x, w in self.weights for name in x.stored.parameters
        }
        self.weights += [(x, self._find(x)) for x in self._copies_for_mtp_depths()]
        self.used = {weight.name for _, weight in self.weights} | {x.name for x in self.tables()}
        self.used |= self._repeated_head()
        refuse_unknown(
            self._checkpoint,
            filter(self._belongs_to_a_block, self._checkpoint.shards.keys() - self.used),
            "model",
        )

    def tables(self) -> list[Weight]:
        names, tables = table_names(self.family, self._model), self._model.route_tables
        return [Weight.find(self._checkpoint, x, tables.shape[1:], None) for x in names]

    def route_tables(self) -> RouteTables | None:
        tables = [table.read() for table in self.tables()]
        return RouteTables.of(np.stack(tables)) if tables else None

    def array(self, name: str, sharding: Any) -> jax.Array:
        shape, part = self._ours[name].shape, functools.partial(self._read, name)
        if sharding is None:
            return jax.numpy.asarray(part((slice(None),) * len(shape)))
        return jax.make_array_from_callback(shape, sharding, part)

    def _read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A shard of a parameter. Only the tensors that it touches are read, one at a time."""
        like = self._ours[name]
        depth = next(n for n in range(3) if (name, (0,) * n) in self._holding)
        ranges = [range(size)[part] for size, part in zip(like.shape, index, strict=True)]
        shard = np.empty([*map(len, ranges)], like.dtype)
        for place in np.ndindex(shard.shape[:depth]):
            tensor, weight = self._holding[
                name, tuple(x[n] for x, n in zip(ranges, place, strict=False))
            ]
            shard[place] = tensor.stored.split(weight.read(), tensor.shapes(self._ours))[name][
                index[depth:]
            ]
        return shard

    def _find(self, tensor: Tensor) -> Weight:
        shape = tensor.stored.shape(tensor.shapes(self._ours))
        joined, checkpoint = Joined.of(tensor, self._ours), self._checkpoint
        if joined is None or not any(name in checkpoint.shards for name in joined.names):
            return Weight.find(checkpoint, tensor.stored.names, shape, self.block)
        weight = Weight.find(checkpoint, joined.names, joined.shape, None)
        rows = weight.values._replace(shape=(math.prod(joined.shape[:-1]), shape[1]))
        return weight._replace(values=rows.part(joined.first_row, shape[0]))

    def _copies_for_mtp_depths(self) -> Iterator[Tensor]:
        """Some files repeat the embedding and the head there. They are saved as the model's own."""
        config, embedding = self._model.config, "embed_tokens.embedding"
        head = embedding if self._model.lm_head is None else "lm_head.kernel"
        for layer in range(len(config.blocks), len(config.all_blocks)):
            for name, parameter in ("embed_tokens", embedding), ("shared_head.head", head):
                names = all_names(self.family, f"layers.{layer}.{name}.weight")
                if self._checkpoint.entry(*names):
                    yield Tensor(Stored(names, [parameter]), ())

    def _repeated_head(self) -> set[str]:
        found = self._model.lm_head is None and self._checkpoint.entry(
            *all_names(self.family, "lm_head.weight")
        )
        if found and not np.array_equal(
            found[1].read(), self._holding["embed_tokens.embedding", ()][1].read()
        ):
            raise ValueError(
                f"tie_word_embeddings is true, but {found[0]} differs from the embedding."
            )
        return {found[0]} if found else set()

    def _belongs_to_a_block(self, name: str) -> bool:
        """But not to an indexer that its layer never runs."""
        found = re.match(r"(model\.)?(language_model\.(?:model\.)?)?layers\.(\d+)\.", name)
        blocks = self._model.config.all_blocks
        if found is None or int(found[3]) >= len(blocks):
            return False
        return ".indexer." not in name or blocks[int(found[3])].selects
