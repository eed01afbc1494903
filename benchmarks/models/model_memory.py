"""The compiler's memory plan for a full fine-tune. Needs JAX's CUDA plugin, but no GPU.

python -m benchmarks.models.model_memory MODEL TOKENS GPUS [all]

With `all`, the attention is recomputed too.
"""

import sys
import time

import jax

import jaxdsa
from benchmarks.common.measuring import absent_h100s, report
from benchmarks.common.published_layer import COMPILER_OPTIONS
from benchmarks.common.published_models import OPTIMIZER, fresh_model, step


def plan(name, tokens, gpus, remat):
    rows, axes = max(gpus // 256, 1), ("data", "cp")  # No model here has more than 256 experts.
    mesh, options = jax.sharding.Mesh(absent_h100s(gpus).devices.reshape(rows, -1), axes), {}
    if gpus > 1:
        cp = jaxdsa.ContextParallel("cp", batch_axis="data", expert_axis="cp")
        options = {"cp": cp, "fsdp_axis": axes}

    def placed(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        model = jax.eval_shape(lambda: fresh_model(name, **options))
        model.remat = remat
        model = jax.tree.map(placed, model, model.options.placement.specs(model))
        adam, *rest = jax.eval_shape(OPTIMIZER.init, model)
        state = adam._replace(count=placed(adam.count, jax.P()), mu=model, nu=model), *rest
        row = placed(jax.ShapeDtypeStruct((rows, tokens), "int32"), jax.P(*axes if options else ()))
        shardings = *jax.tree.map(lambda x: x.sharding, (model, state)), None
        lowered = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings).lower(
            model, state, row
        )
        return lowered.compile(COMPILER_OPTIONS)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        raise SystemExit(__doc__)
    jax.config.update("jax_platforms", "cpu")
    start = time.perf_counter()
    remat = sys.argv[4] if sys.argv[4:] else True
    memory = plan(sys.argv[1], *map(int, sys.argv[2:4]), remat).memory_analysis()
    sizes = memory.argument_size_in_bytes / 1e9, memory.temp_size_in_bytes / 1e9
    figures = "{:.1f} GB held, {:.1f} GB temporary".format(*sizes)
    report(" ".join(sys.argv[1:]), f"{figures}, compiled in {time.perf_counter() - start:.0f} s")
