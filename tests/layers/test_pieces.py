"""The sparse layer takes its queries in pieces, each in the cheaper of two forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdsa
from jaxdsa._src.kernels.sm90 import HOPPER
from jaxdsa._src.layers.attention import latent
from jaxdsa._src.ops.latent import core
from jaxdsa._src.ops.latent.forms import Piece
from jaxdsa._src.ops.latent.maps import HeadMaps
from jaxdsa.nnx import DeepSeekSparseAttention, DeepSeekSparseAttentionConfig
from tests.layers.support import results_and_gradients, small_layer
from tests.support import assert_close, exhaustive, normal, on_ranks, primitives, segments

# With pieces of 16 and the top 6: short documents, a masked one, padding alone, and a long one.
IDS = segments([3, 5, -2, 17, 5, -16, 42], [90])
X, COTANGENT = normal(0, 2, 90, 20), normal(1, 2, 90, 20)
V32_MAPS, GLM_MAPS = (
    HeadMaps(*(jax.ShapeDtypeStruct(x, "f4") for x in ((576, heads, key), (512, heads, value))))
    for heads, key, value in ((128, 192, 128), (64, 256, 256))
)


@pytest.fixture
def in_pieces(monkeypatch):
    def switch():
        monkeypatch.setattr(core, "_SHORTEST_PIECE", 16)
        monkeypatch.setattr(core, "_MOST_PIECES", 6)
        monkeypatch.setattr(latent, "WORTH_EXPANDING", 1)
        jax.clear_caches()

    monkeypatch.setattr(latent, "WORTH_EXPANDING", 1000)
    jax.clear_caches()
    yield switch
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [exhaustive(1), 3])
def test_pieces_in_either_form_equal_one_absorbed_piece(precise_path, in_pieces, ranks):
    def run(x, cotangent, ids, indices, cp=None, document_offsets=None):
        layer = small_layer(
            dtype=precise_path.dtype, implementation=precise_path.implementation, cp=cp
        )
        return results_and_gradients(layer, x, cotangent, ids, indices=indices)

    rows, chooser = slice(1 + (ranks > 1)), small_layer(implementation="xla")
    indices = np.array(jax.jit(lambda layer: layer(X, segment_ids=IDS)[1].indices)(chooser))
    indices[0, 2, 3] = 1  # A row that counts twice.
    given = [x[rows] for x in (X, COTANGENT, IDS, indices)]
    want = jax.device_get(jax.jit(run)(*given))
    in_pieces()
    if ranks == 1:
        got = jax.jit(run)(*given)
    else:
        got = on_ranks(run, jaxdsa.ContextParallel("cp"), 3, None, *given, ends_with_gradients=True)
    assert_close(got, want, precise_path.tolerance)


@pytest.mark.parametrize(
    ("first", "start", "listed", "is_expanded"),
    [
        (0, 0, [0, -1, -1], True),
        (40, 37, [37, 39, 40], True),
        (40, 36, [37, 39, 40], False),  # Past the window.
        (40, 37, [37, 37, 40], False),
        (40, 37, [-1, 39, 40], False),
    ],
)
def test_the_choice_of_a_form(first, start, listed, is_expanded):
    stop = jnp.arange(first, first + 5)[None] + 1
    indices, visible = jnp.tile(jnp.int32(listed), (1, 5, 1)), (0 * stop + start, stop)
    piece = Piece(None, indices, visible, np.zeros((1, 99)), V32_MAPS)
    assert piece.is_cheaper_expanded(HOPPER.costs) == is_expanded


@pytest.mark.parametrize(
    ("maps", "lengths", "is_expanded"),
    [
        (V32_MAPS, [32], True),
        (V32_MAPS, [40], False),
        (V32_MAPS, [40, 20], True),
        (GLM_MAPS, [32], False),
        (GLM_MAPS, [24], True),
    ],
)
def test_the_pairs_of_a_whole_piece_and_its_widths_decide_its_form(maps, lengths, is_expanded):
    """A document of 32 with the top 8 is about as dense as one of 8,192 with the top 2,048."""
    start = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)[None]
    stop = np.arange(1, sum(lengths) + 1)[None]
    rows = start[..., None] + np.arange(8)
    indices = jnp.where(rows < stop[..., None], rows, -1)
    piece = Piece(None, indices, (jnp.int32(start), jnp.int32(stop)), np.zeros((1, 99)), maps)
    assert piece.is_cheaper_expanded(HOPPER.costs) == is_expanded


def test_a_published_layer_holds_no_whole_absorbed_queries():
    config, types = DeepSeekSparseAttentionConfig.deepseek_v32(), {"dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: DeepSeekSparseAttention(config, rngs=nnx.Rngs(0), **types))

    def kept_bytes(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, config.hidden_size), jnp.bfloat16)
        traced = jax.jit(lambda *x: jax.vjp(lambda layer, x: layer(x), *x)[1]).trace(layer, x)
        used = (x.aval for step in primitives(traced.jaxpr) for x in step.outvars)
        assert max(x.size for x in used if hasattr(x, "size")) < 32_768 * 128 * 512 // 2
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(traced.out_info))

    assert (kept_bytes(32_768) - kept_bytes(16_384)) / 16_384 <= 275 * 1024
