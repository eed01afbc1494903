"""The public function of dense attention."""

from typing import Any

import jax

from jaxdsa._src.base.checks import (
    Shapes,
    check_groups,
    check_integer,
    check_positive,
    check_same_dtype,
)
from jaxdsa._src.ops.causal_attention.core import attend_densely, dense_options
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel, checked_segment_ids, run_sharded


def causal_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    scale: float | None = None,
    segment_ids: jax.Array | None = None,
    window: int | None = None,
    sinks: jax.Array | None = None,
    return_lse: bool = False,
    repeatable: bool = False,
    cp: ContextParallel | None = None,
    document_offsets: jax.Array | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Attention of each token over itself and the earlier tokens of its document.

        logits = scale * query[t, h] . key[s, h // (H / Hk)]
        out[t, h] = softmax([logits, sinks[h]])[:-1] . value[s, h // (H / Hk)]

    Padding outputs 0 and adds to no gradient, whatever it holds. Time follows the area that is
    visible. Gradients reach `query`, `key`, `value` and `sinks`, from both results. The backward
    pass keeps the inputs, the output and the LSE. Under `cp`, keys, values and their gradients
    travel; queries never do.

    Args:
      query: [B, T, H, D].
      key: [B, T, Hk, D], of the query's type. Hk divides H.
      value: [B, T, Hk, Dv], of the query's type.
      scale: A positive Python number, by default D^-0.5.
      segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
      window: A token sees itself and at most `window - 1` tokens before it.
      sinks: [H]. A logit, not scaled, whose value is zero; -inf is no sink.
      return_lse: Also return the log of the softmax's denominator.
      repeatable: Sum the gradient of `query` in a fixed order, so that every run gives the same
        bits. Nothing else varies in either mode.
      cp: With it, all token arrays are stored in its layout.
      document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
      implementation: As in `sparse_mla`.

    Returns:
      The output [B, T, H, Dv]. With `return_lse`, also float32 [B, T, H]: a natural logarithm that
      includes the sink, and is -inf on padding with no sink.
    """
    scale = checked_scale(Shapes(), query, key, value, sinks, scale)
    dim, value_dim = query.shape[3], value.shape[3]
    window = None if window is None else check_integer("window", window)
    out, lse = run_sharded(
        attend_densely,
        cp,
        (query, (key, value), checked_segment_ids(segment_ids, query), sinks),
        ("B T H", "B T H", "B T", "H"),
        "B T H",
        document_offsets,
        options=dense_options(
            query.dtype, dim, value_dim, scale, implementation, repeatable, window
        ),
        clear_padding=segment_ids is not None,
    )
    return (out, lse) if return_lse else out


def checked_scale(
    shapes: Shapes, query: Any, key: Any, value: Any, sinks: Any, scale: Any
) -> float:
    """Checks the arrays, and gives the softmax's scale."""
    shapes.check("query", query, "B T H D")
    shapes.check("key", key, "B T Hk D")
    shapes.check("value", value, "B T Hk Dv")
    if sinks is not None:
        shapes.check("sinks", sinks, "H")
    check_same_dtype(query=query, key=key, value=value)
    check_groups(query.shape[2], key.shape[2], "The key's heads")
    return query.shape[3] ** -0.5 if scale is None else check_positive("scale", scale)
