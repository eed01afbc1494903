import functools

import jax
import jax.numpy as jnp
import pytest

from jaxdsa import ContextParallel, linen
from tests.layers.support import (
    CONFIG,
    V4_CONFIG,
    packed,
    results_and_gradients,
    small_layer,
    small_v4,
)
from tests.support import as_if_on, assert_same_bits, needs_new_jax, on_ranks


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("new", "layout", "exchange"),
    [
        (small_layer, "zigzag", "ring"),
        (functools.partial(small_v4, "sparse"), "zigzag_per_document", "streaming"),
    ],
    ids=["v3.2", "v4"],
)
def test_a_layer_repeats_on_several_ranks(new, layout, exchange):
    cp = ContextParallel("cp", layout=layout, exchange=exchange)
    arrays, offsets = packed([900, 3, 600], 1536, 3, layout)
    layer = new(dtype=jnp.float16, cp=cp, repeatable=True, changes={"index_topk": 100})

    def run(*arrays, cp, document_offsets):
        return results_and_gradients(layer, *arrays, document_offsets=document_offsets)

    on_ranks(run, cp, 3, offsets, *arrays, ends_with_gradients=True, call=assert_same_bits)


@needs_new_jax
@pytest.mark.parametrize(
    ("kind", "config"),
    [(linen.DeepSeekSparseAttention, CONFIG), (linen.CompressedSparseAttention, V4_CONFIG)],
)
def test_the_option_reaches_the_attention_and_the_loss(kind, config):
    x = jnp.ones((1, 40, 20))

    def ordered_sums(**options):
        layer = kind(config, dtype=jnp.bfloat16, **options)

        def objective(variables):
            y, aux = layer.apply(variables, x)
            return y.sum() + aux.indexer_loss.sum()

        variables = jax.eval_shape(layer.init, jax.random.key(0), x)
        with as_if_on():
            return str(jax.make_jaxpr(jax.grad(objective))(variables)).count("ordered_row_sums")

    assert (ordered_sums(), ordered_sums(repeatable=True)) == (0, 2)
