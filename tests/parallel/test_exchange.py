"""The exchange alone, on a pytree of keys and values with heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdsa
from jaxdsa import ContextParallel
from jaxdsa._src.parallel.context import run_sharded
from jaxdsa._src.parallel.exchange import Exchange, Keys
from jaxdsa._src.sequence.selection import Selection
from tests.support import EXCHANGES, assert_close, cpu_mesh, normal


def linear_attention(query, keys):
    """Its results for disjoint sets of keys add up."""
    row, (indices, ranges) = (
        jnp.arange(keys.length),
        (keys.selection.indices, keys.selection.ranges),
    )
    seen = sum((start[..., None] <= row) & (row < stop[..., None]) for start, stop in ranges)
    seen += 0 if indices is None else (indices[..., None] == row).sum(axis=2)
    return jnp.einsum("bts,bthd,bshd,bshv->bthv", seen, query, keys.rows["key"], keys.rows["value"])


def own_rows(rows):
    stop = jnp.ones_like(rows["key"][..., 0, 0], jnp.int32).cumsum(axis=1)
    return Keys(rows, Selection(ranges=((stop - 1, stop),), longest_ranges=(1,)))


def exchanged(shards, query, keys, local, d_out):
    exchange = Exchange(shards, keys, own_rows(local))

    def gradients(keys):
        run = lambda query, rows: linear_attention(query, keys._replace(rows=rows))  # noqa: E731
        return jax.vjp(run, query, keys.rows)[1](d_out)

    out = exchange.reduce(lambda keys: linear_attention(query, keys), jnp.add, 0 * d_out)
    return out, *exchange.sum_gradients(gradients, query, keys.rows)


@pytest.mark.parametrize("name", EXCHANGES)
def test_any_pytree_travels_and_its_gradients_come_home(name):
    query, d_out, random = normal(0, 2, 18, 2, 3), normal(1, 2, 18, 2, 5), np.random.default_rng(0)
    rows, local = ({"key": normal(n, 2, 18, 2, 3), "value": normal(n, 2, 18, 2, 5)} for n in (2, 3))
    bounds = tuple(np.sort(random.integers(0, 19, (2, 2, 18), np.int32), axis=0))
    selection = Selection(random.integers(-2, 21, (2, 18, 4), np.int32), (bounds,), (18,))

    @jax.jit
    def on_one_device():
        def run(query, rows, local):
            return sum(linear_attention(query, x) for x in (Keys(rows, selection), own_rows(local)))

        out, pull_back = jax.vjp(run, query, rows, local)
        return out, *pull_back(d_out)

    cp = ContextParallel("cp", exchange=name)
    stored = jaxdsa.to_layout((query, Keys(rows, selection), local, d_out), 3)
    with jax.set_mesh(cpu_mesh(cp=3)):
        got = jax.device_get(run_sharded(exchanged, cp, stored, ("B T",) * 4, "B T"))
    assert_close(jaxdsa.from_layout(got, 3), on_one_device(), 2e-5)
