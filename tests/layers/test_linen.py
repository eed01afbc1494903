import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxdsa
import jaxdsa.linen
from jaxdsa._src.layers.kinds import new_layer
from tests.layers.support import CONFIG, DELTA_CONFIGS, DENSE_CONFIGS, V4_CONFIG
from tests.support import XLA, assert_close, cpu_mesh, exhaustive, normal, segments

X, IDS = normal(0, 2, 24, 20), segments([17, 7], [21, -3])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Block(nn.Module):
    attention: functools.partial

    @nn.compact
    def __call__(self, x, segment_ids):
        y, aux = self.attention(name="attention")(x, segment_ids=segment_ids)
        return x + y, aux.indexer_loss


def objective(x, losses):
    return (x**2).mean() + sum(loss.mean() for loss in jax.tree.leaves(losses))


@pytest.mark.parametrize(
    ("name", "config", "ranks"),
    [
        ("DeepSeekSparseAttention", CONFIG, 1),
        exhaustive("CompressedSparseAttention", V4_CONFIG, 1),
        slow("KimiDeltaAttention", DELTA_CONFIGS["kda"], 2),
        slow("GroupedQueryAttention", DENSE_CONFIGS["grouped"], 1),
        exhaustive("MultiHeadLatentAttention", DENSE_CONFIGS["latent"], 2),
    ],
)
def test_scan_and_remat_give_the_gradients_of_nnx(name, config, ranks):
    cp = jaxdsa.ContextParallel("cp", layout="contiguous")
    stack = nn.scan(
        nn.remat(Block, policy=jaxdsa.remat_policy),
        variable_axes={"params": 0},
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=2,
    )(functools.partial(getattr(jaxdsa.linen, name), config, cp=cp))

    def in_nnx(variables):
        def block(x, params):
            layer = nnx.eval_shape(lambda: new_layer(config, rngs=nnx.Rngs(0)))
            nnx.update(layer, params)
            y, aux = layer(x, segment_ids=IDS)
            return x + y, aux.indexer_loss

        return objective(*jax.lax.scan(block, X, variables["params"]["attention"]))

    with jax.set_mesh(cpu_mesh(cp=ranks)):
        variables = jax.device_get(jax.jit(stack.init)(jax.random.key(0), X, IDS))
        got = jax.jit(jax.grad(lambda variables: objective(*stack.apply(variables, X, IDS))))
        got = jax.device_get(got(variables))
    assert_close(got, jax.jit(jax.grad(in_nnx))(variables), XLA.tolerance)
    assert all(layer.any() for leaf in jax.tree.leaves(got) for layer in leaf)
    assert any((first != second).all() for first, second in jax.tree.leaves(variables))


def test_a_layer_lends_its_latents_to_another():
    plain = dataclasses.replace(DENSE_CONFIGS["latent"], rope_theta=None, yarn=None)
    lends, borrows = (dataclasses.replace(plain, latent_sharing=x) for x in ("lends", "borrows"))

    class Pair(nn.Module):
        @nn.compact
        def __call__(self, x):
            lender = jaxdsa.linen.MultiHeadLatentAttention(lends, name="lender")
            latents = lender.latents(x)
            x = x + lender(x, latents=latents)[0]
            return jaxdsa.linen.MultiHeadLatentAttention(borrows)(x, latents=latents)[0], latents

    random = np.random.default_rng(0)
    shapes = jax.eval_shape(Pair().init, jax.random.key(0), X)
    variables = jax.tree.map(lambda x: random.standard_normal(x.shape, x.dtype), shapes)
    layer = nnx.eval_shape(lambda: new_layer(lends, rngs=nnx.Rngs(0)))
    nnx.update(layer, variables["params"]["lender"])
    got, want = jax.jit(lambda layer: (Pair().apply(variables, X)[1], layer.latents(X)))(layer)
    assert_close(got, want, XLA.tolerance)


def test_parameters_are_those_of_nnx_and_are_checked():
    module = jaxdsa.linen.GatedDeltaNet(DELTA_CONFIGS["gdn"])
    params = jax.eval_shape(module.init, jax.random.key(0), X)["params"]
    layer = nnx.eval_shape(lambda: new_layer(DELTA_CONFIGS["gdn"], rngs=nnx.Rngs(0)))
    chex.assert_trees_all_equal_shapes_and_dtypes(params, nnx.to_pure_dict(nnx.state(layer)))
    for changed, message in [
        (params | {"o_norm": {}}, "params lacks o_norm/scale"),
        (params | {"bias": X}, "params holds the unknown bias"),
        (params | {"A_log": X}, r"A_log of shape \(2, 24, 20\); the config implies \(4,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(module.apply, {"params": changed}, X)


def test_heads_may_be_split_inside_the_callers_shard_map():
    params = jax.eval_shape(jaxdsa.linen.DeepSeekSparseAttention(CONFIG).init, jax.random.key(0), X)
    specs = dict.fromkeys(params["params"], jax.P()) | {"o_proj": jax.P("heads")}
    specs |= dict.fromkeys(["q_b_proj", "kv_b_proj"], jax.P(None, "heads"))
    cp = jaxdsa.ContextParallel("cp", head_axis="heads")
    tokens, module = jax.P(None, "cp"), jaxdsa.linen.DeepSeekSparseAttention(CONFIG, cp=cp)
    with jax.set_mesh(cpu_mesh(cp=2, heads=2)):
        run = jax.shard_map(module.apply, in_specs=({"params": specs}, tokens), out_specs=tokens)
        assert jax.eval_shape(run, params, X)[0].shape == X.shape
