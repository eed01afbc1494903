"""What the GPU's compiler schedules beside a ring's transfers, for two machines of H100s."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxdsa
from benchmarks.common.measuring import absent_h100s
from benchmarks.common.published_layer import COMPILER_OPTIONS, CONFIG, both_passes, new_layer

pytestmark = pytest.mark.gpu
CP = jaxdsa.ContextParallel("cp", ranks_per_machine=8)


def tokens(mesh, *shape):
    sharding = jax.NamedSharding(mesh, jax.P(None, "cp"))
    return jax.ShapeDtypeStruct((1, 4096 * mesh.size, *shape), jnp.bfloat16, sharding=sharding)


def beside_each_transfer(traced, **options):
    """For each transfer in the schedule, whether a kernel, or a loop or branch of them, runs."""
    text = traced.lower().compile(COMPILER_OPTIONS | options).as_text()
    spans = re.findall(
        r" collective-permute\(|collective-permute-start\(.*?collective-permute-done\(",
        text,
        re.DOTALL,
    )
    return [bool(re.search(r"mosaic_gpu|kind=kCustom| while\(| conditional\(", x)) for x in spans]


def test_dense_attention_hides_every_hop():
    def total(*arrays):
        return jnp.square(jaxdsa.causal_attention(*arrays, cp=CP)).sum()

    x = tokens(mesh := absent_h100s(16), 8, 128)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(x, x, x)
    forward, backward, *last_hop_home = beside_each_transfer(traced)
    assert forward and backward and not any(last_hop_home)


def test_a_sparse_layer_hides_some_hops():
    x = tokens(mesh := absent_h100s(16), CONFIG.hidden_size)
    layer = jax.tree.map(
        lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())),
        jax.eval_shape(lambda: new_layer(cp=CP)),
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(both_passes).trace(layer, x, x)
    assert sum(beside_each_transfer(traced, xla_gpu_enable_latency_hiding_scheduler=True)) >= 2
