"""`IndexerTopkBackend` and `IndexerLossBackend` on the portable kernels."""

from jaxdsa._src.kernels.common.indexer.loss import LossOnKernels
from jaxdsa._src.kernels.common.indexer.topk import TopkOnKernels
from jaxdsa._src.kernels.portable import ptx
from jaxdsa._src.kernels.portable.indexer.dense_loss import sum_over_heads, through_relu
from jaxdsa._src.kernels.portable.indexer.scores import (
    patch_keys,
    score_blocks,
    score_patches,
    score_splits,
)
from jaxdsa._src.kernels.portable.indexer.sparse_loss import (
    accumulate_index_gradients,
    reduce_over_heads,
)
from jaxdsa._src.kernels.portable.scatter import scatter_add_rows

TOPK = TopkOnKernels(
    patch_keys,
    score_patches,
    score_blocks,
    score_splits,
    barrier=lambda: ptx.sync_warpgroup(),  # Looked up late, so that a twin can stand in.
    multiplies_fp8=False,
)
LOSS = LossOnKernels(
    reduce_over_heads, accumulate_index_gradients, scatter_add_rows, sum_over_heads, through_relu
)
