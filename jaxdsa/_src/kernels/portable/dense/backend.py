"""`CausalAttentionBackend` for every GPU."""

import functools

from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.kernels.common.dense import passes
from jaxdsa._src.kernels.common.elementwise import backend as elementwise_kernels
from jaxdsa._src.kernels.portable.dense.backward import key_gradients, query_gradients
from jaxdsa._src.kernels.portable.dense.backward_fused import all_gradients
from jaxdsa._src.kernels.portable.dense.forward import attend_ranges
from jaxdsa._src.kernels.portable.dense.step import attend_splits

KERNELS = passes.DenseKernels(
    attend_ranges,
    attend_splits,
    query_gradients,
    key_gradients,
    all_gradients,
    step_blocks_per_sm=3,
)

elementwise: ElementwiseBackend = elementwise_kernels
declines = passes.declines
forward = functools.partial(passes.forward, kernels=KERNELS)
backward = functools.partial(passes.backward, kernels=KERNELS)
