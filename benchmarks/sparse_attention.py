"""`sparse_mla`: 4,096 queries that each select 2,048 of 32,768 keys, at widths 576/512."""

import functools

import jax
import jax.numpy as jnp
from common import (
    announce,
    check,
    milliseconds,
    normal,
    random_indices,
    report,
    temporary_gigabytes,
)

import jaxdsa
from jaxdsa import reference

TOKENS, KEYS, TOPK, CHECKED = 4096, 32_768, 2048, 16
OPTIONS = {"scale": 576**-0.5, "value_dim": 512}


def with_pull_back(function, query, kv, indices):
    return jax.vjp(lambda query, kv: function(query, kv, indices, **OPTIONS), query, kv)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(function, query, kv, indices, d_out):
    out, pull_back = with_pull_back(function, query, kv, indices)
    return out, pull_back(d_out)


def check_last_queries(run, query, kv, indices, d_out):
    """Only they get a cotangent, so the reference needs no others."""
    out, (d_query, d_kv) = run(query, kv, indices, d_out.at[:, :-CHECKED].set(0))
    query, indices, d_out, out, d_query = (
        x[:, -CHECKED:] for x in (query, indices, d_out, out, d_query)
    )
    check((out, d_query, d_kv), both_passes(reference.sparse_mla, query, kv, indices, d_out))


def main():
    announce("sparse_mla")
    shuffled = random_indices([KEYS] * TOKENS, TOPK)
    forward = jax.jit(functools.partial(with_pull_back, jaxdsa.sparse_mla))
    backward = jax.jit(lambda pull_back, d_out: pull_back(d_out))
    # Timed apart from `forward`, which would copy the inputs that it hands on.
    plain_forward = jax.jit(functools.partial(jaxdsa.sparse_mla, **OPTIONS))

    def one_after_the_other(query, kv, indices, d_out):
        return plain_forward(query, kv, indices), backward(forward(query, kv, indices)[1], d_out)

    for heads in 64, 128:
        query, kv = normal(0, (1, TOKENS, heads, 576)), normal(1, (1, KEYS, 576))
        d_out = normal(2, (1, TOKENS, heads, 512))
        for order, indices in ("shuffled", shuffled), ("ascending", jnp.sort(shuffled)):
            check_last_queries(one_after_the_other, query, kv, indices, d_out)
            times = (
                milliseconds(plain_forward, query, kv, indices),
                milliseconds(backward, forward(query, kv, indices)[1], d_out),
            )
            report(
                f"{heads} heads, {order}: forward, backward", "{:8.2f} ms {:8.2f} ms".format(*times)
            )

    arrays = query, kv, shuffled, d_out
    xla = both_passes.lower(
        functools.partial(jaxdsa.sparse_mla, implementation="xla"), *arrays
    ).compile()
    check_last_queries(xla, *arrays)
    report(
        "XLA path, 128 heads, shuffled: both passes",
        f"{milliseconds(xla, *arrays):8.2f} ms, {temporary_gigabytes(xla):.2f} GB",
    )


if __name__ == "__main__":
    main()
