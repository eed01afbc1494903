"""Each operation as its formula, with ordinary autodiff: for small inputs and your own tests."""

from jaxdsa._src.reference.attention import (
    causal_attention,
    indexer_loss,
    indexer_topk,
    sparse_attention,
    sparse_mla,
)
from jaxdsa._src.reference.delta_rule import gated_delta_rule

__all__ = [
    "causal_attention",
    "gated_delta_rule",
    "indexer_loss",
    "indexer_topk",
    "sparse_attention",
    "sparse_mla",
]
