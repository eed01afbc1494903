"""Kernels for every NVIDIA GPU since the A100: `mma.sync`, `cp.async`, 99 KB of shared memory.

All warps of a block do the same work, so these are the kernels to read first. Start with
`toolkit.py`, and then `dense/forward.py`.
"""

from jaxdsa._src.kernels.common.family import KernelFamily, Kernels
from jaxdsa._src.kernels.portable.costs import COSTS


def _load() -> Kernels:
    from jaxdsa._src.kernels.common import rms_norm
    from jaxdsa._src.kernels.common.elementwise import backend as elementwise
    from jaxdsa._src.kernels.portable import stream_reading
    from jaxdsa._src.kernels.portable.delta.backend import BACKEND as delta
    from jaxdsa._src.kernels.portable.dense import backend as dense
    from jaxdsa._src.kernels.portable.experts import backend as experts
    from jaxdsa._src.kernels.portable.grouped import backend as grouped
    from jaxdsa._src.kernels.portable.indexer import backend as indexer
    from jaxdsa._src.kernels.portable.sparse import backend as attention

    return Kernels(
        attention=attention,
        dense=dense,
        grouped=grouped,
        topk=indexer.TOPK,
        loss=indexer.LOSS,
        delta=delta,
        experts=experts,
        elementwise=elementwise,
        norm=rms_norm,
        stream_reading=stream_reading,
    )


PORTABLE = KernelFamily(
    name="portable",
    description="an NVIDIA GPU of compute capability 8.0 or later (A100, L4, H100, B200)",
    capabilities=r"([89]|\d\d)\.\d+",
    kinds=r"(NVIDIA )?(G?[ABHL]\d|RTX (A\d|PRO|\d+ Ada)|GeForce RTX [3-9]0)",
    oldest_jax=(0, 11, 2),
    load=_load,
    costs=COSTS,
)
