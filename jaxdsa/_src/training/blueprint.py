"""A run's model as arrays by name: their shapes, where each comes from, and which learn."""

import dataclasses
import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import nnx

from jaxdsa._src.checkpoints.files import Checkpoint
from jaxdsa._src.checkpoints.source import Source, read_config
from jaxdsa._src.checkpoints.stored_model import StoredModel
from jaxdsa._src.layers.attention.base import Stage, indexer_parameters
from jaxdsa._src.layers.feed_forward.config import MlpConfig
from jaxdsa._src.layers.indexer.config import IndexerConfig
from jaxdsa._src.models.arrays import arrays_of
from jaxdsa._src.models.config import BlockConfig, ModelConfig
from jaxdsa._src.models.families import family_and_fields
from jaxdsa._src.models.fields import Fields
from jaxdsa._src.models.lora import USUAL_TARGETS, add_lora
from jaxdsa._src.models.model import LanguageModel, ModelOptions
from jaxdsa._src.models.rope_fields import rope_of
from jaxdsa._src.sequence.rope import Yarn
from jaxdsa._src.training.data.byte_rows import VOCABULARY
from jaxdsa._src.training.presets import PRESETS
from jaxdsa._src.training.settings import Settings

Arrays = dict[str, jax.Array]


class Blueprint:
    """It is made under the mesh, and reads no weights until they are asked for."""

    def __init__(
        self,
        settings: Settings,
        source: Source | None,
        config: ModelConfig,
        options: ModelOptions,
        remat: Any,
    ) -> None:
        self.settings, self.options, self._source, self._remat = settings, options, source, remat
        # Depths that the source lacks start afresh.
        like = config.all_blocks[-1 if source else 0]
        fresh = (like,) * (settings.mtp_depth - config.mtp_depth)
        self.config = dataclasses.replace(config, mtp_blocks=config.mtp_blocks + fresh)
        model = nnx.eval_shape(self._build)
        self._structure, mesh = jax.tree.structure(model), jax.sharding.get_mesh()
        specs = jax.tree.leaves(options.placement.specs(model))
        self.shapes = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))
            for (name, x), spec in zip(arrays_of(model).items(), specs, strict=True)
        }
        self._plain = nnx.eval_shape(lambda: LanguageModel(config, options, rngs=nnx.Rngs(0)))
        self._indexers = _names(model, indexer_parameters)
        frozen = self._published if settings.lora else set()
        self._may_learn = {x for x in _names(model, nnx.Param) if _in_source(x) not in frozen}

    @property
    def fields(self) -> Fields:
        """Of the source's `config.json`."""
        return family_and_fields(json.loads(self._source.config_json))[1] if self._source else {}

    @property
    def _published(self) -> set[str]:
        """Under adapters, an added indexer learns whole."""
        return {x for x in arrays_of(self._plain) if not (self._source and self._source.adds(x))}

    @property
    def selects(self) -> bool:
        return any(block.selects for block in self.config.all_blocks)

    @property
    def stages(self) -> dict[Stage, range]:
        """The steps of each that has any."""
        settings, stages, first = self.settings, {}, 1
        last: Stage = "sparse" if self._indexers & self._may_learn or not self.selects else "frozen"
        lengths: dict[Stage, int] = {"dense": settings.dense_steps, "warmup": settings.warmup_steps}
        for stage, length in (lengths | {last: settings.steps}).items():
            if length:
                stages[stage], first = range(first, first + length), first + length
        return stages

    def learning(self, stage: Stage | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of what learns in that stage, or in any."""
        names = self._may_learn
        if stage in ("warmup", "dense"):
            names = names & self._indexers if stage == "warmup" else names - self._indexers
        return {name: self.shapes[name] for name in sorted(names)}

    def model(self, arrays: Mapping[str, Any], stage: Stage = "frozen") -> LanguageModel:
        model = jax.tree.unflatten(self._structure, [arrays[name] for name in self.shapes])
        model.set_attributes(stage=stage, raise_if_not_found=False)
        model.source, model.remat = self._source, self._remat
        if self._reader is not None:
            model.route_tables = self._reader.route_tables()
        return model

    def first_arrays(self, names: Collection[str]) -> Arrays:
        """From the source where it has them, and else from the seed."""
        stored = self._published if self._reader else set()
        fresh = {
            name: self.shapes[name].sharding for name in names if _in_source(name) not in stored
        }

        @jax.jit(out_shardings=fresh)
        def draw() -> Arrays:
            return {name: x for name, x in arrays_of(self._build()).items() if name in fresh}

        arrays = draw() if fresh else {}
        for name in names:
            if self._reader and name not in fresh:
                arrays[name] = self._reader.array(_in_source(name), self.shapes[name].sharding)
        return arrays

    @functools.cached_property
    def _reader(self) -> StoredModel | None:
        source = self._source
        return StoredModel(source, self._plain) if source and source.has_weights else None

    def _build(self) -> LanguageModel:
        settings = self.settings
        model = LanguageModel(self.config, self.options, rngs=nnx.Rngs(settings.seed))
        if self._source is None:  # A byte model starts with even guesses, and learns faster so.
            assert model.lm_head is not None
            model.embed_tokens.embedding[...] *= 50
            model.lm_head.kernel[...] *= 0
        if settings.lora:
            adds = self._source is not None and self._source.adds_indexers
            indexers = r"|self_attn\.indexer\.[\w.]+" * (settings.warmup_steps > 0 and not adds)
            rngs = nnx.Rngs(settings.seed + 1)
            add_lora(model, settings.lora, rngs=rngs, targets=USUAL_TARGETS + indexers)
        return model


def _in_source(name: str) -> str:
    return name.replace(".base_module.", ".")


def _names(model: LanguageModel, kind: Any) -> set[str]:
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model, kind))}


def model_config(
    settings: Settings, checkpoint: Checkpoint | None
) -> tuple[Source | None, ModelConfig]:
    return (
        (None, _preset_config(settings))
        if checkpoint is None
        else _source_config(settings, checkpoint)
    )


def _preset_config(settings: Settings) -> ModelConfig:
    layers = PRESETS[settings.model or ""][settings.preset or ""].layers
    width = layers[0].hidden_size
    mlp = MlpConfig(hidden_size=width, intermediate_size=4 * width, gated=False)
    return ModelConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        blocks=tuple(BlockConfig(layer, mlp) for layer in layers),
        rms_norm_eps=1e-6,
        head_bias=True,
        mtp_shares_norm=True,
    )


def _source_config(settings: Settings, checkpoint: Checkpoint) -> tuple[Source, ModelConfig]:
    read = functools.partial(read_config, checkpoint, has_weights=not settings.random_weights)
    family, fields = family_and_fields(json.loads(read(None, None, False)[0].config_json))
    yarn, rope = None, rope_of(fields)
    if settings.yarn:
        with checkpoint.blaming("config.json"):
            length = (
                rope.get("original_max_position_embeddings") or fields["max_position_embeddings"]
            )
        mscale = rope.get("mscale_all_dim") or 0.0
        yarn = Yarn(factor=settings.yarn, original_length=length, mscale_all_dim=mscale)
    mtp, topk = bool(settings.mtp_depth and family.mtp_depth(fields)), settings.sparse_topk
    indexer = IndexerConfig(topk=topk, block_size=settings.sparse_block) if topk else None
    source, config = read(settings.rope_theta, yarn, mtp, indexer)
    return source, dataclasses.replace(config, mtp_blocks=config.mtp_blocks[: settings.mtp_depth])
