"""The attention layer of DeepSeek-V3.2 and GLM-5."""

from jaxdsa._src.layers.attention.latent import LatentAttention
from jaxdsa._src.layers.attention.sparse_config import DeepSeekSparseAttentionConfig


class DeepSeekSparseAttention(LatentAttention[DeepSeekSparseAttentionConfig]):
    """Multi-head latent attention, in absorbed form, over the keys that an indexer selects.

    The input is the block's normalised one, and the residual connection is yours to add. The
    output gives the indexer no gradient; it learns from `aux.indexer_loss`, which moves nothing
    else. Parameters are named as in the published checkpoints.

    Args:
      config: The sizes.
      dtype: Of the computation; by default that of the input and the matrices together.
        The kernels need bfloat16 or float16.
      param_dtype: Of the parameters.
      cp: With it, all token arrays are stored in its layout.
      implementation: As in `sparse_mla`.
      stage: An attribute that you may change. `"sparse"` attends to the selection, with the sparse
        loss. `"warmup"` attends to all visible keys, with the dense loss, and only the indexer's
        parameters get gradients. `"frozen"` attends to the selection and computes no loss.
        `"dense"` is plain causal attention, and leaves the indexer out.
      repeatable: An attribute that you may change. As in `sparse_mla`, and for the indexer's loss.
      kernel_metadata: For each projection that you name (`"q_b_proj"`, `"indexer.wk"`, ...), the
        `kernel_metadata` of its `nnx.Linear`, such as `{"out_sharding": (None, "model")}`.
      rngs: For the initial weights.
    """

    CONFIG = DeepSeekSparseAttentionConfig
