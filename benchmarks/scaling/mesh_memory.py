"""Compiles a V3.2 layer's two passes for 8, 64 and 256 H100s, at 16,384 tokens each.

Needs JAX's CUDA plugin, but no GPU.
"""

import re

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.common.measuring import absent_h100s, report, temporary_gigabytes
from benchmarks.common.published_layer import CONFIG, both_passes, new_layer
from jaxdsa import ContextParallel

TOKENS_EACH = 16_384


def compile_layer(devices, exchange):
    mesh = absent_h100s(devices)

    def array(shape, *spec):
        return jax.ShapeDtypeStruct(
            shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )

    layer = nnx.eval_shape(lambda: new_layer(cp=ContextParallel("cp", exchange=exchange)))
    x = array((1, devices * TOKENS_EACH, CONFIG.hidden_size), None, "cp")
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(both_passes).trace(jax.tree.map(lambda p: array(p.shape), layer), x, x)
    return traced.lower().compile()


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"temporaries on each device, and instructions (JAX {jax.__version__})")
    for exchange in "streaming", "ring", "all_gather":
        for devices in 8, 64, 256:
            compiled = compile_layer(devices, exchange)
            text = compiled.as_text()
            if "mosaic_gpu" not in text or ("collective-permute" in text) == (
                exchange == "all_gather"
            ):
                raise SystemExit("The program lacks the kernels, or has the wrong collectives.")
            instructions = len(re.findall(r"^\s+(ROOT )?%", text, re.MULTILINE))
            report(
                f"{exchange}, {devices} devices",
                f"{temporary_gigabytes(compiled):6.2f} GB {instructions:6}",
            )


if __name__ == "__main__":
    main()
