"""`GatedDeltaRuleBackend` from the portable kernels."""

from jaxdsa._src.kernels.common.delta.backend import ChunkedDeltaRule
from jaxdsa._src.kernels.portable.delta import scan
from jaxdsa._src.kernels.portable.delta.gradients import input_gradients
from jaxdsa._src.kernels.portable.delta.prepare import prepare_chunks

BACKEND = ChunkedDeltaRule(prepare_chunks, scan, input_gradients)
