"""The kernel that finds the gradients of what was prepared, from both scans' results."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdsa._src.kernels.compat import Ref
from jaxdsa._src.kernels.delta import chunks
from jaxdsa._src.kernels.delta.chunks import (
    HALVES,
    WIDTH,
    Chunk,
    Padding,
    read,
    send,
    sum_rows,
    times_rows,
    wait_until_sent,
    write,
)
from jaxdsa._src.kernels.tiles import TILE, operand_buffer, sum_of_products, transposed

# Beside a number for each token, the gradient's table has the decay of the state's channels.
D_BETA, D_DECAY = 0, 2


class Scanned(NamedTuple):
    """What the two scans leave, and the output's gradient."""

    d_out: Any  # [N, H, V]
    d_errors: Any
    updates: Any
    states: Any  # [chunk * H, V, K]
    d_states: Any


class PreparedGradients(NamedTuple):
    """Of the operands with all their factors."""

    table: Any  # [chunk, H, 2, 128]
    query: Any  # [N, H, K]
    read_key: Any
    write_key: Any
    pairs: Any  # [N, H, 128]: of the scores, then of the overlaps times beta. Not masked.


def prepared_gradients(
    scanned: Scanned, value: jax.Array, table: jax.Array, padding: Padding
) -> tuple[PreparedGradients, jax.Array]:
    """Also gives the value's gradient."""
    (tokens, heads, _), dtype = value.shape, value.dtype

    parts = range(len(HALVES))

    def delta_prepared_gradients(
        scanned: Scanned, value: Ref, table: Ref, padding: Padding, d_value: Ref, *rest: Ref
    ) -> None:
        out, (*buffers, arrived, values_in) = PreparedGradients(*rest[:5]), rest[5:]
        shared, chunk = Scanned(*buffers), Chunk.of_block(tokens, heads)
        roles, has_padding = padding.roles.at[chunk.tokens], padding.count[chunk.number]
        for source, target in zip(scanned[:3], shared[:3], strict=True):
            plgpu.copy_gmem_to_smem(chunk.of(source), target, arrived)
        for source, target in zip(scanned[3:], shared[3:], strict=True):
            for part in parts:
                plgpu.copy_gmem_to_smem(chunk.state(source, part), target[part], arrived)
        beta = chunks.by_row(chunk.entry(table), chunks.BETA)
        plgpu.barrier_wait(arrived)
        chunks.clear_padding(has_padding, roles, shared.d_out)

        for number, half in enumerate(HALVES):
            low, high = (
                read(transposed(shared.states[part].at[:, half]))
                * read(transposed(shared.d_states[part].at[:, half]))
                for part in parts
            )
            chunks.set_table_row(chunk.entry(out.table), D_DECAY + number, sum_rows(low + high))

        def through(left: Ref, states: Ref) -> jax.Array:
            return sum_of_products([(left.at[:, HALVES[part]], states[part]) for part in parts])

        # Each result leaves through a buffer that has had its last use.
        def leave(matrix: jax.Array, tile: Ref, target: Ref) -> None:
            write(tile, matrix)
            send((tile, chunk.of(target)))

        leave(through(shared.updates, shared.d_states), shared.d_states[0], out.write_key)
        values = shared.d_states[1]
        plgpu.copy_gmem_to_smem(chunk.of(value), values, values_in)
        pairs = [sum_of_products([(left, transposed(shared.updates))]) for left in shared[:2]]
        write(shared.updates.at[:, HALVES[0]], pairs[0])
        write(shared.updates.at[:, HALVES[1]], -pairs[1])
        send((shared.updates, chunk.of(out.pairs)))
        leave(through(shared.d_out, shared.states), shared.d_out, out.query)
        leave(-through(shared.d_errors, shared.states), shared.states[0], out.read_key)

        plgpu.barrier_wait(values_in)
        chunks.clear_padding(has_padding, roles, values)
        d_errors = read(shared.d_errors)
        chunks.set_table_row(chunk.entry(out.table), D_BETA, sum_rows(d_errors * read(values)))
        leave(times_rows(d_errors, beta), values, d_value)
        wait_until_sent()

    per_token = jax.ShapeDtypeStruct(value.shape, dtype)
    d_table = jax.ShapeDtypeStruct((tokens // TILE, heads, 2, WIDTH), jnp.float32)
    scratch = [
        *[operand_buffer((TILE, WIDTH), dtype)] * 3,
        *[[operand_buffer((TILE, WIDTH), dtype)] * len(parts)] * 2,
        plgpu.Barrier(num_arrivals=3 + 2 * len(parts)),
        plgpu.Barrier(),
    ]
    d_value, *gradients = chunks.launch_over_chunks(
        delta_prepared_gradients, value, [per_token, d_table, *[per_token] * 4], scratch
    )(scanned, value, table, padding)
    return PreparedGradients(*gradients), d_value
