"""The public function of sparse attention."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdsa._src.base.checks import (
    Shapes,
    as_indices,
    check_integer,
    check_positive,
    check_same_dtype,
)
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.ops.sparse_mla.core import attend, sparse_mla_options
from jaxdsa._src.parallel.context import ContextParallel, run_sharded
from jaxdsa._src.sequence.rope import InverseRope, rope_angles
from jaxdsa._src.sequence.selection import Selection


def sparse_mla(
    query: jax.Array,
    kv: jax.Array,
    indices: jax.Array,
    *,
    scale: float,
    value_dim: int | None = None,
    sinks: jax.Array | None = None,
    inverse_rope: InverseRope | None = None,
    return_lse: bool = False,
    repeatable: bool = False,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Attention of each query over the rows of `kv` that it lists. All heads share rows and lists.

        logits = scale * query[t, h] . kv[indices[t]]
        out[t, h] = softmax([logits, sinks[h]])[:-1] . kv[indices[t], :value_dim]

    The indices carry all masking. One outside `[0, S)` is ignored and never read, and a repeated
    one counts each time. A query with no valid index outputs 0 and adds to no gradient.

    Gradients reach `query`, `kv` and `sinks`, from both results. The backward pass keeps the
    inputs, the output and the LSE. It sums the gradient of `kv` in float32, on a GPU by default in
    an order that varies from run to run. Under `cp`, keys and their gradients travel; queries never
    do.

    Args:
      query: [B, T, H, D].
      kv: [B, S, D], of the query's type. A row is a key, and its first channels are the value.
      indices: Integers [B, T, K]: rows of the original order, whatever the layout.
      scale: A positive Python number. In MLA it comes from the head's width before absorption.
      value_dim: Dv, by default D.
      sinks: [H]. A logit, not scaled, whose value is zero; -inf is no sink.
      inverse_rope: Turns the output's last channels back by each query's position, as DeepSeek-V4
        does. Only the turned output exists, and only it is kept.
      return_lse: Also return the log of the softmax's denominator.
      repeatable: Sum the gradient of `kv` in a fixed order, so that every run gives the same bits.
        Nothing else varies in either mode.
      cp: With it, S is T, and all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
      implementation: `"mosaic_gpu"`, `"portable"` or `"xla"` runs or raises. None takes the best
        kernels that can run, and warns once if a GPU has to do without.

    Returns:
      The output [B, T, H, Dv]. With `return_lse`, also float32 [B, T, H]: a natural logarithm that
      includes the sink, and is -inf with neither a key nor a sink.
    """
    shapes = Shapes()
    shapes.check("query", query, "B T H D")
    shapes.check("kv", kv, "B S D" if cp is None else "B T D")
    shapes.check("indices", indices, "B T K", "integer")
    if sinks is not None:
        shapes.check("sinks", sinks, "H")
    check_same_dtype(query=query, kv=kv)
    dim = query.shape[-1]
    value_dim = dim if value_dim is None else check_integer("value_dim", value_dim)
    if value_dim > dim:
        raise ValueError(f"value_dim must be at most the width of kv, {dim}; got {value_dim}.")
    scale = check_positive("scale", scale)
    angles = None if inverse_rope is None else _angles(inverse_rope, shapes, value_dim)
    options = sparse_mla_options(
        query.dtype, dim, value_dim, scale, implementation, repeatable, rotates=angles is not None
    )
    out, lse = run_sharded(
        attend,
        cp,
        (query, kv, Selection(as_indices(indices), maybe_shuffled=True), sinks, angles),
        ("B T H", "B T", "B T", "H", "B T"),
        "B T H",
        document_offsets,
        options=options,
    )
    return (out, lse) if return_lse else out


def _angles(inverse_rope: InverseRope, shapes: Shapes, value_dim: int) -> jax.Array:
    if not isinstance(inverse_rope, InverseRope):
        raise ValueError(
            f"inverse_rope must be a jaxdsa.InverseRope, got {type(inverse_rope).__name__}."
        )
    positions, frequencies = inverse_rope
    shapes.check("inverse_rope.positions", positions, "B T", "integer")
    shapes.check("inverse_rope.frequencies", frequencies, "R/2")
    if 2 * len(frequencies) > value_dim:
        raise ValueError(
            f"inverse_rope's {len(frequencies)} frequencies turn {2 * len(frequencies)} channels, "
            f"but the value has {value_dim}. Give one frequency for each pair."
        )
    return rope_angles(jnp.asarray(positions), jnp.asarray(frequencies, jnp.float32))
