"""One rank's experts: no token is dropped, and only the chosen experts' products are paid for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.base.varying import varying_like
from jaxdsa._src.contracts.experts import ExpertsBackend, ExpertTiles
from jaxdsa._src.ops.experts import xla
from jaxdsa._src.ops.experts.dispatch import Links, combine, dispatch, most_rows, sort_by_expert
from jaxdsa._src.ops.implementation import Implementation, choose

_XLA: ExpertsBackend = xla
_CHUNK_BYTES = 1_200_000_000  # The most that the tokens' copies for their experts take at once.


def experts_backend(dtype: DTypeLike, implementation: Implementation | None) -> ExpertsBackend:
    return choose(
        "experts",
        implementation,
        _XLA,
        lambda kernels: kernels.experts,
        lambda x: x.declines(dtype),
    )


class Routed(NamedTuple):
    x: jax.Array  # [n, D]
    routes: jax.Array  # [n, k], -1 for none.
    weights: jax.Array  # [n, k]


class Experts(NamedTuple):
    """This rank's experts, which are numbered from `first`, of `total` on all ranks."""

    first: int | jax.Array
    total: int
    gate_and_up: list[jax.Array]  # One of [E, D, 2 F], or its halves.
    down: jax.Array  # [E, F, D]
    activation: Callable[[jax.Array, jax.Array], jax.Array]
    backend: ExpertsBackend

    def apply(self, tokens: Routed) -> jax.Array:
        """Each token's weighted sum over those of its experts that are here."""
        (count, k), size = tokens.routes.shape, tokens.x.shape[1] * tokens.x.dtype.itemsize
        chunks = -(-count * k * size // _CHUNK_BYTES)
        if chunks == 1:
            return self._with_enough_rows(tokens)

        def split(x: jax.Array) -> jax.Array:
            padded = jnp.pad(x, ((0, -count % chunks), (0, 0)), constant_values=-1)
            return padded.reshape(chunks, -1, x.shape[1])

        parts = lax.map(jax.checkpoint(self._with_enough_rows), jax.tree.map(split, tokens))
        return lax.collapse(parts, 0, 2)[:count]

    def round_the_ring(self, tokens: Routed, axis: str) -> jax.Array:
        """Tokens visit every rank's experts, and their sums follow them home."""
        size = lax.axis_size(axis)
        pairs = [(rank, (rank + 1) % size) for rank in range(size)]

        def hop(carry: tuple[Routed, jax.Array], _: None) -> tuple[Any, None]:
            following, sums = lax.ppermute(carry, axis, pairs)
            return (following, sums + jax.checkpoint(self.apply)(carry[0])), None

        zeros = varying_like(jnp.zeros_like(tokens.x, wide_type(tokens.x.dtype)), self.down)
        (_, sums), _ = lax.scan(hop, (varying_like(tokens, self.down), zeros), length=size)
        return lax.ppermute(sums, axis, pairs).astype(tokens.x.dtype)

    def _with_enough_rows(self, tokens: Routed) -> jax.Array:
        """Most choices are for other ranks, so room for all of them is taken only if needed."""
        tokens = varying_like(tokens._replace(routes=tokens.routes - self.first), self.down)
        here, choices = len(self.down), tokens.routes.size
        if (usual := 2 * choices * here // self.total) >= choices:
            return self._on_rows(choices, tokens)
        fits = ((tokens.routes >= 0) & (tokens.routes < here)).sum() <= usual
        with_all_rows = jax.checkpoint(functools.partial(self._on_rows, choices))
        with_usual_rows = jax.checkpoint(functools.partial(self._on_rows, max(usual, 1)))
        return lax.switch(fits.astype(jnp.int32), [with_all_rows, with_usual_rows], tokens)

    def _on_rows(self, choices: int, tokens: Routed) -> jax.Array:
        (x, routes, weights), here = tokens, len(self.down)
        groups, each = sort_by_expert(routes.ravel(), here, most_rows(choices, here))
        links = Links(each.token // routes.shape[1], each.rows.reshape(routes.shape))
        product = functools.partial(_product, self.backend, groups)
        gate_and_up, down = varying_like((self.gate_and_up, self.down), x)
        rows = dispatch(x, links)
        hidden = jnp.concatenate([product(rows, kernels) for kernels in gate_and_up], axis=1)

        @jax.checkpoint  # Without it, the activation's float32 steps would be kept.
        def activate(hidden: jax.Array, weights: jax.Array) -> jax.Array:
            # The router's weights are applied here, where the rows are narrowest.
            return (self.activation(*jnp.split(hidden, 2, axis=1)) * weights).astype(x.dtype)

        return combine(
            product(activate(hidden, dispatch(weights.reshape(-1, 1), each)), down), links
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    backend: ExpertsBackend, groups: ExpertTiles, rows: jax.Array, kernels: jax.Array
) -> Any:
    return backend.product(rows[None], kernels[None], groups, transposed=False)[0]


def _product_forward(backend: ExpertsBackend, *arguments: Any) -> Any:
    return _product(backend, *arguments), arguments


def _product_backward(backend: ExpertsBackend, arguments: Any, d_out: jax.Array) -> Any:
    groups, rows, kernels = arguments
    d_rows = backend.product(d_out[None], kernels[None], groups, transposed=True)
    return None, d_rows[0], backend.kernel_gradients(rows[None], d_out[None], groups)[0]


_product.defvjp(_product_forward, _product_backward)
