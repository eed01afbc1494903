"""One of several processes that compute the cases in FOLDER, and leave their results there.

    python -m tests.real_ranks.rank FOLDER PORT RANKS RANK

Compiling takes nearly all the time, so each program is compiled by one rank for all.
"""

import importlib
import pathlib
import pickle
import sys
import threading
import time
import traceback

import jax
import numpy as np
from jax.experimental import serialize_executable

import jaxdsa


def write(file, value):
    file.with_suffix(".draft").write_bytes(pickle.dumps(value))
    file.with_suffix(".draft").replace(file)


def read_once_written(file, check=lambda: None):
    while not file.exists():
        check()
        time.sleep(0.02)
    return pickle.loads(file.read_bytes())


def mesh_of(case):
    return jax.sharding.Mesh(np.reshape(jax.devices(), (case.row_groups, -1)), ("data", "cp"))


def layout_of(case):
    from tests.real_ranks.cases import OFFSETS

    ranks = mesh_of(case).shape["cp"]
    return {"num_shards": ranks, "layout": case.layout, "document_offsets": OFFSETS}


def compiled(case):
    """The program, and its arguments with their specs."""
    from tests.real_ranks.cases import OFFSETS, work_of

    cp = jaxdsa.ContextParallel(
        "cp",
        layout=case.layout,
        exchange=case.exchange,
        batch_axis="data",
        expert_axis=case.expert_axis,
        ranks_per_machine=2 if case.layout == "contiguous" else None,  # A ring of two levels.
    )
    with jax.set_mesh(mesh_of(case)):
        work = work_of(case.kind, cp)
        tokens = jaxdsa.to_layout(work.tokens, **layout_of(case))
        arguments = work.weights, OFFSETS, *tokens
        specs = work.specs, jax.P("data"), *(jax.P("data", "cp") for _ in tokens)
        program = jax.jit(work.function, in_shardings=specs, out_shardings=jax.P())
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        return serialize_executable.serialize(program.lower(*shapes).compile()), arguments, specs


def compile_each(cases, folder):
    for case in cases:
        try:
            write(folder / f"{case}.program", compiled(case))
        except Exception:  # That case's test fails with it, and the others go on.
            write(folder / f"{case}.program", traceback.format_exc())


def results(case, serialized, arguments, specs):
    def placed(x, spec):
        sharding = jax.NamedSharding(mesh_of(case), spec)
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    program = serialize_executable.deserialize_and_load(*serialized)
    tokens, gradients = jax.device_get(program(*jax.tree.map(placed, arguments, specs)))
    return jaxdsa.from_layout(tokens, **layout_of(case)), gradients


def main(folder, port, ranks, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    jax.devices()  # All ranks meet here, before any is busy.
    # Another rank's kernels need Mosaic's runtime, which this rank may not have loaded yet.
    importlib.import_module("jax.experimental.mosaic.gpu")
    cases = read_once_written(folder / "cases")
    threading.Thread(target=compile_each, args=(cases[rank::ranks], folder), daemon=True).start()
    for case in cases:
        program = read_once_written(folder / f"{case}.program")
        found = program if isinstance(program, str) else results(case, *program)
        write(folder / f"{case}.{rank}.result", found)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:]))
