"""A run first checks those of its kernels that we have not run on its kind of GPU."""

import contextlib
import hashlib
import importlib.metadata
import pathlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxdsa._src.base import device
from jaxdsa._src.checkpoints.runs.blueprint import Blueprint
from jaxdsa._src.data.cache import cache_folder
from jaxdsa._src.layers.attention.compressed_config import CompressedSparseAttentionConfig
from jaxdsa._src.layers.attention.dense_config import GroupedQueryAttentionConfig
from jaxdsa._src.layers.common.narrow_kernel import narrow_kernels
from jaxdsa._src.layers.common.streams import StreamsConfig
from jaxdsa._src.layers.delta.config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig
from jaxdsa._src.models.config import BlockConfig, ModelConfig
from jaxdsa._src.ops.experts.core import experts_backend
from jaxdsa._src.ops.implementation import kernels_are_untried_here
from jaxdsa._src.ops.probes import cases
from jaxdsa._src.ops.probes.experts import fp8_experts, narrow_experts
from jaxdsa._src.ops.probes.probe import Probe

_TOKENS = 600  # Several tiles, and a part of one.


def check_untried_kernels(
    blueprint: Blueprint, cache: str | pathlib.Path | None, note: Callable[[str], None]
) -> None:
    """Raises on a mismatch. A check that passed is remembered in the cache."""
    implementation, kind = blueprint.options.implementation, device.target_device().kind
    if implementation == "xla" or not kernels_are_untried_here():
        return
    sample = cases.Sample(jnp.dtype(blueprint.options.dtype).name, _TOKENS)
    every = *_of_model(sample, blueprint.config), *_of_quantised_experts(sample, blueprint)
    probes = {probe.name: probe for probe in every}
    # Each process checks one of its own devices, apart from the run's mesh.
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("alone",))):
        for name, probe in probes.items():
            record = cache_folder(cache) / "checked" / _key(kind, name, sample.dtype.name)
            if record.exists():
                continue
            note(f"checking the kernels once on this {kind}: {name}")
            try:
                probe.checked_error(probe.compiled(implementation)())
            except ArithmeticError as error:
                raise ValueError(
                    f"The kernels are wrong on this {kind}, in {name}: {error}. --implementation "
                    "xla trains without them. Please report this, with what `jaxdsa doctor` prints."
                ) from None
            with contextlib.suppress(OSError):  # Without a cache, the next run checks again.
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()


def _key(*parts: str) -> str:
    """Another version of the kernels, of the compiler or of CUDA is checked anew."""
    names = "jaxdsa", "jax", "jaxlib", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"
    versions = [x.version for name in names for x in importlib.metadata.distributions(name=name)]
    platform = jax.local_devices()[0].client.platform_version
    return hashlib.sha256(repr((parts, versions, platform)).encode()).hexdigest()


def _of_quantised_experts(sample: cases.Sample, blueprint: Blueprint) -> Iterator[Probe]:
    if not any(isinstance(block.mlp, ExpertsConfig) for block in blueprint.config.all_blocks):
        return
    kernels = narrow_kernels(blueprint.abstract_model)
    for format in sorted({x.format for name, x in kernels.items() if ".experts." in name}):
        yield narrow_experts(sample, format)
    implementation = blueprint.options.implementation
    if blueprint.settings.fp8 and experts_backend(sample.dtype, implementation).fp8 is not None:
        yield fp8_experts(sample)


def _of_model(sample: cases.Sample, config: ModelConfig) -> Iterator[Probe]:
    for block in dict.fromkeys(config.all_blocks):
        yield from _probes(sample, block)
    if isinstance(config.streams, StreamsConfig):
        yield cases.streams(sample, config.streams.hc_mult)
    yield cases.norm(sample, config.hidden_size)


def _probes(sample: cases.Sample, block: BlockConfig) -> Iterator[Probe]:
    """The operations of a block, at its widths."""
    layer = block.attention
    if isinstance(block.mlp, ExpertsConfig):
        yield cases.experts(sample)
    if isinstance(layer, GatedDeltaNetConfig):
        yield cases.delta(sample, "GDN", layer.linear_key_head_dim, layer.linear_value_head_dim)
        yield cases.elementwise(sample, layer.linear_value_head_dim)
    elif isinstance(layer, KimiDeltaAttentionConfig):
        yield cases.delta(sample, "KDA", layer.head_dim, layer.head_dim)
        yield cases.elementwise(sample, layer.head_dim)
    elif isinstance(layer, CompressedSparseAttentionConfig):
        yield cases.latent(sample, layer.num_attention_heads, layer.head_dim, layer.head_dim)
        yield cases.queries(sample, layer.head_dim, layer.qk_rope_head_dim // 2)
        if layer.has_indexer:
            sizes = layer.index_n_heads, layer.index_head_dim
            yield from _of_indexer(sample, *sizes, layer.head_dim, (layer.head_dim,))
    elif isinstance(layer, GroupedQueryAttentionConfig):
        group, dim = layer.num_attention_heads // layer.num_key_value_heads, layer.head_dim
        yield cases.dense(sample, 2 * group, 2, dim, dim)
        yield cases.elementwise(sample, dim)
        if (indexer := layer.indexer) is not None:
            yield cases.grouped(sample, 2 * group, 2, dim, indexer.block_size)
            yield from _of_indexer(sample, indexer.num_heads, indexer.head_dim, dim, (2, dim))
    else:
        rotary, latent = layer.qk_rope_head_dim, layer.kv_lora_rank
        key = layer.qk_nope_head_dim + rotary
        yield cases.dense(sample, 2, 2, key, layer.v_head_dim)
        if (indexer := layer.indexer) is not None:
            yield cases.latent(sample, layer.num_attention_heads, latent + rotary, latent)
            sizes = indexer.num_heads, indexer.head_dim
            yield from _of_indexer(sample, *sizes, latent + rotary, (2, key))


def _of_indexer(
    sample: cases.Sample, heads: int, dim: int, selected_dim: int, dense_key: tuple[int, ...]
) -> Iterator[Probe]:
    """A latent layer attends to selected latents, but in its warm-up to expanded keys."""
    yield cases.selection(sample, heads, dim)
    yield cases.sparse_loss(sample, heads, dim, selected_dim)
    yield cases.dense_loss(sample, heads, dim, dense_key)
