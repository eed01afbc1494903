"""Each operation as its formula, with ordinary autodiff: for small inputs and your own tests."""

from jaxdsa._src.reference.attention import indexer_loss, indexer_topk, sparse_mla

__all__ = ["indexer_loss", "indexer_topk", "sparse_mla"]
