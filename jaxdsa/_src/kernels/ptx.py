"""Gathers, scatters, histograms and running sums, which Pallas lacks. All inline PTX lives here.

The interpreter cannot run PTX, so `tests/kernels/twins.py` has an array twin of each helper.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu import utils as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxdsa._src.kernels.compat import READ_ONLY, Ref
from jaxdsa._src.kernels.tiles import MATRIX, PER_ROW, SWIZZLED, TILE

RUN = 2048  # A warpgroup holds this many values in order, 16 neighbours to a thread.
IN_ORDER = plgpu.Layout.WG_STRIDED((RUN,), vec_size=RUN // 128)
_SCALAR = plgpu.Layout.WG_SPLAT(())
# Data that is read once or twice must not push the keys, or their gradients, out of L2.
_PASSING = ".reg .b64 passing; createpolicy.fractional.L2::evict_first.b64 passing, 1.0;"
_ONE_THREAD = """.reg .b32 thread; .reg .pred one;
    mov.u32 thread, %tid.x; and.b32 thread, thread, 127; setp.eq.u32 one, thread, 0;"""


def gather_layout(rows: int) -> Any:
    """The layout of `gather_rows`'s ids. Eight lanes share a row, to read whole 128-byte lines."""
    return plgpu.Layout.TILED(
        plgpu.Tiling(((rows,), (rows // 4,), (4,), (1,))),
        warp_dims=(-4,),
        lane_dims=(-2, plgpu.Replicated(8)),
        vector_dim=-1,
    )


def gather_rows(source: Ref, ids: jax.Array, target: Ref, passing: bool = False) -> None:
    """Starts `target[r] = source[ids[r]]`; a negative id reads nothing and writes zeros.

    `source` is in global memory and `target`, of 32 or 64 rows, is an operand buffer. L2 drops
    `passing` rows first.
    """
    rows, width = target.shape
    policy, modifier, operand = (_PASSING, ".L2::cache_hint", ", passing") if passing else [""] * 3

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, gather_layout(rows), plgpu.RefType(SWIZZLED)))
    def start(_: Any, source: Any, ids: Any, target: Any) -> None:
        group_bytes, line_group_bytes = (2 * stride for stride in _strides(target)[:2])
        for index, row_id in enumerate(_scalars(ids)):
            # Rows come in groups of eight. Row r's 16-byte chunk c is stored at chunk c ^ r.
            copies = "".join(
                f"cp.async.cg.shared.global{modifier} [to+{line * line_group_bytes}],"
                f" [from+{line * 128}], 16, size{operand};"
                for line in range(width // TILE)
            )
            _asm(
                f""".reg .b32 thread, warp, row, chunk, to, size, id; .reg .b64 from; .reg .pred ok;
                mov.u32 thread, %tid.x; bfe.u32 warp, thread, 5, 2; and.b32 chunk, thread, 7;
                bfe.u32 row, thread, 3, 2; add.u32 row, row, {index % 2 * 4};
                xor.b32 to, chunk, row; mad.lo.u32 to, row, 8, to; mad.lo.u32 to, to, 16, $2;
                mad.lo.u32 to, warp, {rows // 32 * group_bytes}, to;
                add.u32 to, to, {index // 2 * group_bytes};
                setp.ge.s32 ok, $1, 0; selp.b32 size, 16, 0, ok; max.s32 id, $1, 0;
                mad.wide.u32 from, chunk, 16, $0;
                mad.wide.u32 from, id, {2 * _strides(source)[0]}, from;
                {policy} {copies}""",
                "l,r,r",
                [_address(source), row_id, _address(target)],
            )

    start(source, ids, target)


def wait_for_gathers(pending: int = 0) -> None:
    """Closes a group of gathers, and waits for all of this thread's groups but the last `pending`.

    Other threads and the matrix units see the rows after `plgpu.commit_smem()`.
    """

    @plgpu.inline_mgpu()
    def wait(_: Any) -> None:
        _asm(f"cp.async.commit_group; cp.async.wait_group {pending};", "", [])

    wait()


def landings(count: int) -> Any:
    """Scratch for barriers that gathers signal. Pallas's own cannot be passed to PTX."""
    return plgpu.SMEM((2 * count,), jnp.int32)


def start_landings(barriers: Ref) -> None:
    """All of a block's warpgroups call this first."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def start(_: Any, ref: Any) -> None:
        starts = "".join(
            f"@first mbarrier.init.shared.b64 [$0+{4 * word}], 128;"
            for word in range(0, barriers.shape[0], 2)
        )
        _asm(
            f""".reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x;
            setp.eq.u32 first, thread, 0; {starts} bar.sync 0;""",
            "r",
            [_address(ref)],
        )

    start(barriers)


def signal_landing(barriers: Ref, number: jax.Array) -> None:
    """Without waiting: the barrier opens once this warpgroup's gathers and stores so far are in."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def signal(_: Any, ref: Any) -> None:
        text = "cp.async.mbarrier.arrive.shared.b64 [$0]; mbarrier.arrive.shared.b64 _, [$0];"
        _asm(text, "r", [_address(ref)])

    signal(barriers.at[pl.ds(2 * number, 2)])


def wait_for_landing(barriers: Ref, number: jax.Array, earlier_landings: jax.Array) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _SCALAR))
    def wait(_: Any, ref: Any, parity: Any) -> None:
        _asm(
            """.reg .pred open; again: mbarrier.try_wait.parity.shared.b64 open, [$0], $1;
            @!open bra again;""",
            "r,r",
            [_address(ref), parity.registers.item()],
        )

    wait(barriers.at[pl.ds(2 * number, 2)], earlier_landings & 1)


def new_row_sums(rows: int, width: int) -> jax.Array:
    """Zeros for `add_to_rows` to add to, in a channel order that only `read_row_sums` knows."""
    return jnp.zeros((rows, width), jnp.float32)


def add_to_rows(sums: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """Atomically adds `update[r]` to row `ids[r]` from `first_column` on; id -1 is skipped.

    A lane holds channels in pairs and adds two pairs at once: within each 16 channels, channel
    8a + 2b + c lands at 4b + 2a + c.
    """
    _to_rows("red.global.add.v4.f32", sums, ids, first_column, update)


def store_rows(target: Ref, ids: jax.Array, first_column: Any, update: jax.Array) -> None:
    """The same with stores of 16 bits. Within 32 channels, 8a + 2b + c lands at 8b + 2a + c."""
    _to_rows("st.global.v4.b32", target, ids, first_column, update)


def read_row_sums(sums: jax.Array, stored: bool) -> jax.Array:
    """The sums in true channel order, also if they were `stored` before they were added.

    XLA's gather does this far faster than its transpose.
    """
    places = np.arange(sums.shape[1]).reshape(-1, 4, 2, 2).swapaxes(1, 2)
    if stored:
        places = places.reshape(-1, 4, 4, 2).swapaxes(1, 2)
    return sums[:, places.ravel()]


def _to_rows(
    instruction: str, target: Ref, ids: jax.Array, first_column: Any, update: jax.Array
) -> None:
    """Four lanes hold a row. They swap half of it with the four that hold the next, so that eight
    lanes write a whole 128-byte line.
    """
    size = update.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, MATRIX))
    def write(_: Any, target: Any, ids: Any, update: Any) -> None:
        words = _words(update).reshape(-1, 2, size // 2)  # Eight columns, upper or lower row.
        row_bytes = size * _strides(target)[0]
        for half, row_id in enumerate(_scalars(ids)):
            text = f""".reg .b32 lane, bit, other, even_id, odd_id; .reg .b64 even_row, odd_row;
                .reg .pred odd, even_ok, odd_ok; .reg .b32 swapped, x<4>, y<4>;
                mov.u32 lane, %laneid; and.b32 bit, lane, 4; setp.ne.u32 odd, bit, 0;
                shfl.sync.bfly.b32 other, $1, 4, 31, -1;
                selp.b32 even_id, other, $1, odd; selp.b32 odd_id, $1, other, odd;
                setp.ge.s32 even_ok, even_id, 0; setp.ge.s32 odd_ok, odd_id, 0;
                and.b32 lane, lane, 7; mad.wide.u32 odd_row, lane, 16, $0;
                mad.wide.u32 even_row, even_id, {row_bytes}, odd_row;
                mad.wide.u32 odd_row, odd_id, {row_bytes}, odd_row;"""
            row = words[:, half].flatten()
            for line in range(len(row) // 8):
                for i in range(4):
                    low, high = f"${2 + 8 * line + i}", f"${6 + 8 * line + i}"
                    text += f"""selp.b32 swapped, {low}, {high}, odd;
                        shfl.sync.bfly.b32 swapped, swapped, 4, 31, -1;
                        selp.b32 x{i}, swapped, {low}, odd; selp.b32 y{i}, {high}, swapped, odd;"""
                text += f"""
                    @even_ok {instruction} [even_row+{line * 128}], {{x0, x1, x2, x3}};
                    @odd_ok {instruction} [odd_row+{line * 128}], {{y0, y1, y2, y3}};"""
            _asm(text, "l,r" + ",r" * len(row), [_address(target), row_id, *row])

    write(target.at[:, pl.ds(first_column, update.shape[1])], ids, update)


def send_image(source: Ref, target: Ref) -> None:
    """Like `copy_smem_to_gmem` for [rows, 64], but only `fetch_image` can read the result.

    The rows stay swizzled, and L2 drops them first.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def send(_: Any, source_ref: Any, target: Any) -> None:
        _asm(
            f"""{_ONE_THREAD} {_PASSING}
            @one cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint
            [$0], [$1], {128 * source.shape[0]}, passing; cp.async.bulk.commit_group;""",
            "l,r",
            [_address(target), _address(source_ref)],
        )

    send(source, target)


def fetch_image(source: Ref, target: Ref, barriers: Ref, number: jax.Array) -> None:
    """Starts a copy that the barrier's next `signal_landing` covers."""
    size = 128 * source.shape[0]

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def fetch(_: Any, *refs: Any) -> None:
        _asm(
            f"""{_ONE_THREAD} {_PASSING} @one mbarrier.expect_tx.shared.b64 [$2], {size};
            @one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
            [$1], [$0], {size}, [$2], passing;""",
            "l,r,r",
            [_address(ref) for ref in refs],
        )

    fetch(source, target, barriers.at[pl.ds(2 * number, 2)])


def swap_pairs(matrix: jax.Array) -> jax.Array:
    """Swaps columns 2i and 2i + 1, which one thread holds in one register pair."""
    result = plgpu.ShapeDtypeStruct(matrix.shape, matrix.dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def swap(_: Any, matrix: Any) -> Any:
        registers = np.empty_like(matrix.registers)
        for place, pair in np.ndenumerate(matrix.registers):
            registers[place] = vector.shuffle(pair, pair, [1, 0])
        return FragmentedArray(_registers=registers, _layout=matrix.layout, _is_signed=None)

    return swap(matrix)


def count_digits(bins: Ref, digits: jax.Array) -> None:
    """Adds one to `bins[digit]`, in shared memory, for each of a run of digits that has a bin."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), IN_ORDER))
    def count(_: Any, bins_ref: Any, digits: Any) -> None:
        for digit in _scalars(digits):
            _asm(
                f""".reg .b32 at; .reg .pred ok; setp.lt.u32 ok, $1, {bins.shape[0]};
                mad.lo.u32 at, $1, 4, $0; @ok red.shared.add.u32 [at], 1;""",
                "r,r",
                [_address(bins_ref), digit],
            )

    count(bins, digits)


def running_sum(warp_sums: Ref, run: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inclusive running sum of int32, and the total. `warp_sums` is four shared words."""
    results = (
        plgpu.ShapeDtypeStruct((RUN,), jnp.int32, layout=IN_ORDER),
        plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR),
    )

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), IN_ORDER), return_type=results)
    def scan(_: Any, warp_sums: Any, run: Any) -> tuple[Any, Any]:
        in_thread = list(itertools.accumulate(_scalars(run), arith.addi))
        address, int32 = _address(warp_sums), run.mlir_dtype
        across_lanes = "".join(
            f"shfl.sync.up.b32 other|ok, sum, {1 << level}, 0, -1; @ok add.s32 sum, sum, other;"
            for level in range(5)
        )
        across_warps = "".join(
            f"setp.gt.u32 ok, warp, {warp}; @ok add.s32 sum, sum, w{warp};" for warp in range(3)
        )
        both = _asm(
            f""".reg .b32 sum, other, warp, w<4>; .reg .pred ok; mov.b32 sum, $3; {across_lanes}
            mov.u32 warp, %tid.x; bfe.u32 warp, warp, 5, 2;
            mov.u32 other, %laneid; setp.eq.u32 ok, other, 31; mad.lo.u32 other, warp, 4, $2;
            bar.sync $4, 128; @ok st.shared.b32 [other], sum; bar.sync $4, 128;
            ld.shared.v4.b32 {{w0, w1, w2, w3}}, [$2]; {across_warps}
            sub.s32 $0, sum, $3; add.s32 w0, w0, w1; add.s32 w2, w2, w3; add.s32 $1, w0, w2;""",
            "=r,=r,r,r,r",
            [address, in_thread[-1], mgpu.warpgroup_barrier_idx(sync=False)],
            returns="!llvm.struct<(i32, i32)>",
        )
        before, total = (llvm.extractvalue(int32, both, [field]) for field in range(2))
        sums = [arith.addi(before, value) for value in in_thread]
        registers = np.full_like(
            run.registers, vector.from_elements(run.registers.item().type, sums)
        )
        return (
            FragmentedArray(_registers=registers, _layout=run.layout, _is_signed=True),
            FragmentedArray.splat(total, (), is_signed=True),
        )

    return scan(warp_sums, run)


def store_at(target: Ref, places: jax.Array, values: jax.Array) -> None:
    """`target[places] = values` in global memory, for a run of 32-bit values. Skips place -1."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), IN_ORDER, IN_ORDER))
    def store(_: Any, target: Any, places: Any, values: Any) -> None:
        for place, value in zip(_scalars(places), _scalars(values), strict=True):
            _asm(
                """.reg .b64 at; .reg .pred ok; setp.ge.s32 ok, $1, 0;
                mad.wide.u32 at, $1, 4, $0; @ok st.global.b32 [at], $2;""",
                "l,r,r",
                [_address(target), place, value],
            )

    store(target, places, values)


def _asm(text: str, constraints: str, operands: list[Any], returns: str = "!llvm.void") -> Any:
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    result = ir.Type.parse(returns)
    return llvm.inline_asm(result, operands, f"{{{text}}}", clobbers, has_side_effects=True)


def _address(ref: Any) -> Any:
    bits = 32 if mgpu.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.memref_ptr(ref))


def _strides(ref: Any) -> list[int]:
    return ref.type.get_strides_and_offset()[0]


def _scalars(array: Any) -> np.ndarray:
    """The elements that one thread holds, in register order."""
    elements = [
        vector.extract(register, [], [lane])
        for register in array.registers.flat
        for lane in range(register.type.shape[0])
    ]
    return np.array(elements, object)


def _words(array: Any) -> np.ndarray:
    """The same as 32-bit integers, each of which holds two 16-bit elements."""
    word = ir.IntegerType.get_signless(32)
    held = _scalars(array) if mgpu.bitwidth(array.mlir_dtype) == 32 else array.registers.flat
    return np.array([llvm.bitcast(word, x) for x in held], object)
