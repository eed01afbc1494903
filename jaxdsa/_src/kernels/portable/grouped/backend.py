"""`SparseAttentionBackend` on every GPU from the A100 on. Blocks are taken row by row."""

import jax

from jaxdsa._src.kernels.common import grouped
from jaxdsa._src.kernels.common.launch import launches_kernels
from jaxdsa._src.kernels.portable.grouped.by_query import (
    attend_by_query,
    block_heads,
    gradients_by_query,
)
from jaxdsa._src.kernels.portable.scatter import scatter_add_rows
from jaxdsa._src.sequence.selection import Selection

declines = grouped.declines


@launches_kernels
def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    sinks: jax.Array,
    *,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    return grouped.forward(_form(query, key, value), query, key, value, selection, sinks, scale)


@launches_kernels
def backward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    selection: Selection,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    *,
    scale: float,
    repeatable: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    form = _form(query, key, value)
    head_groups = form.group // block_heads(form.group, form.dim, form.value_dim)
    arrays = query, key, value, selection, d_out, lse, delta
    return grouped.backward(
        form, scatter_add_rows, *arrays, scale=scale, repeatable=repeatable, head_groups=head_groups
    )


def _form(query: jax.Array, key: jax.Array, value: jax.Array) -> grouped.ByQuery:
    sizes = grouped.ByQuery.sizes(query, key, value)
    return grouped.ByQuery(*sizes, attend_by_query, gradients_by_query)
