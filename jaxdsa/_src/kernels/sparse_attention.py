"""Sparse attention on the kernels, for any batch, head count and top-k: padding and launches."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdsa._src.kernels import ptx
from jaxdsa._src.kernels.selection import tile_selection
from jaxdsa._src.kernels.sparse_forward import attend
from jaxdsa._src.kernels.sparse_gradients import accumulate_gradients
from jaxdsa._src.kernels.sparse_weights import attention_weights
from jaxdsa._src.kernels.tiles import TILE

_MULTIPROCESSORS = 132  # Of an H100 or H200. Whole waves of blocks leave none idle.
_WEIGHTS_BYTES = 600_000_000  # What the backward kernels may pass between them at a time.


def forward(
    query: jax.Array,
    kv: jax.Array,
    indices: jax.Array,
    sinks: jax.Array,
    *,
    scale: float,
    value_dim: int,
) -> tuple[jax.Array, jax.Array]:
    """The output [B, T, H, Dv] and the LSE without the sink. `sinks` is [H]."""
    batch, tokens, heads, dim = query.shape
    all_heads, all_dim, all_value_dim = _padded_sizes(heads, dim, value_dim)
    out, lse = attend(
        _fold_and_pad(query, all_heads, all_dim),
        _fold_and_pad(kv, all_dim),
        tile_selection(indices, kv.shape[1]),
        jnp.pad(sinks, (0, all_heads - heads)),
        scale=scale,
        value_dim=all_value_dim,
    )
    return _unfold(out, (batch, tokens, heads, value_dim)), _unfold(lse, (batch, tokens, heads))


def backward(
    query: jax.Array,
    kv: jax.Array,
    indices: jax.Array,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """The gradient of `query`, and that of `kv` in float32."""
    query_shape, kv_shape = query.shape, kv.shape
    heads, dim, value_dim = _padded_sizes(*query.shape[2:], d_out.shape[3])
    selection = tile_selection(indices, kv.shape[1])
    query, kv = _fold_and_pad(query, heads, dim), _fold_and_pad(kv, dim)
    d_out = _fold_and_pad(d_out, heads, value_dim)
    # A padded head has an infinite LSE, hence no weight on any key.
    lse, delta = _fold_and_pad(lse, heads, fill=jnp.inf), _fold_and_pad(delta, heads)

    tokens_at_once = max(1, _WEIGHTS_BYTES // (4 * heads * selection.ids[0].size))
    if tokens_at_once > _MULTIPROCESSORS:
        tokens_at_once -= tokens_at_once % _MULTIPROCESSORS
    tokens_at_once = min(tokens_at_once, len(query))
    d_query = jax.new_ref(lax.empty(query.shape, query.dtype))
    d_kv = jax.new_ref(ptx.new_row_sums(*kv.shape))

    def run_chunk(chunk: jax.Array, _: None) -> None:
        inputs, first = (query, kv, selection, d_out), chunk * tokens_at_once
        weights = attention_weights(
            *inputs, lse, delta, first, num_tokens=tokens_at_once, scale=scale
        )
        accumulate_gradients(*inputs, weights, first, d_query, d_kv)

    lax.fori_loop(0, -(-len(query) // tokens_at_once), run_chunk, None)
    return (
        _unfold(jax.freeze(d_query), query_shape),
        _unfold(ptx.read_row_sums(jax.freeze(d_kv)), kv_shape),
    )


def _padded_sizes(heads: int, dim: int, value_dim: int) -> tuple[int, int, int]:
    """The kernels want values in two halves of whole tiles, and at most one more tile of key."""
    value_dim = _round_up(max(value_dim, dim - TILE), 2 * TILE)
    return _round_up(heads, TILE), max(value_dim, _round_up(dim, TILE)), value_dim


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _fold_and_pad(x: jax.Array, *sizes: int, fill: float = 0) -> jax.Array:
    """Folds the batch into the tokens, and pads the other axes to `sizes`."""
    padding = [(0, size - old) for size, old in zip(sizes, x.shape[2:], strict=True)]
    return jnp.pad(x.reshape(-1, *x.shape[2:]), [(0, 0), *padding], constant_values=fill)


def _unfold(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x[:, *(slice(size) for size in shape[2:])].reshape(shape)
