"""Long-context training in JAX: sparse and linear attention, packed and across devices."""

from jaxdsa._src.base.checks import checking_mode
from jaxdsa._src.contracts.gated_delta_rule import DecayGate
from jaxdsa._src.ops.causal_attention.api import causal_attention
from jaxdsa._src.ops.gated_delta_rule.api import gated_delta_rule
from jaxdsa._src.ops.indexer_loss.api import indexer_loss
from jaxdsa._src.ops.indexer_topk.api import indexer_topk
from jaxdsa._src.ops.positions import positions_to_rows, rows_to_positions
from jaxdsa._src.ops.remat import remat_policy
from jaxdsa._src.ops.roll import mtp_roll
from jaxdsa._src.ops.sparse_attention.api import sparse_attention
from jaxdsa._src.ops.sparse_mla.api import sparse_mla
from jaxdsa._src.parallel.context import ContextParallel, token_coordinates
from jaxdsa._src.parallel.cu_seqlens import segments_from_cu_seqlens
from jaxdsa._src.parallel.layouts import from_layout, to_layout
from jaxdsa._src.parallel.packing import pack_documents
from jaxdsa._src.sequence.documents import Coordinates, causal_mask
from jaxdsa._src.sequence.rope import InverseRope

__version__ = "0.2.0"

__all__ = [
    "ContextParallel",
    "Coordinates",
    "DecayGate",
    "InverseRope",
    "causal_attention",
    "causal_mask",
    "checking_mode",
    "from_layout",
    "gated_delta_rule",
    "indexer_loss",
    "indexer_topk",
    "mtp_roll",
    "pack_documents",
    "positions_to_rows",
    "remat_policy",
    "rows_to_positions",
    "segments_from_cu_seqlens",
    "sparse_attention",
    "sparse_mla",
    "to_layout",
    "token_coordinates",
]
