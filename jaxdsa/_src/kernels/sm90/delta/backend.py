"""`GatedDeltaRuleBackend` from Hopper's kernels."""

import jax

from jaxdsa._src.contracts.gated_delta_rule import DeltaInputs, DeltaOptions
from jaxdsa._src.kernels.common.delta.backend import ChunkedDeltaRule
from jaxdsa._src.kernels.common.delta.chunks import Prepared, Scanned
from jaxdsa._src.kernels.sm90.delta import scan
from jaxdsa._src.kernels.sm90.delta.channel_gradients import channel_gradients
from jaxdsa._src.kernels.sm90.delta.head_gradients import head_gradients
from jaxdsa._src.kernels.sm90.delta.prepare import prepare_chunks


def _input_gradients(
    inputs: DeltaInputs,
    padded: jax.Array,
    prepared: Prepared,
    scanned: Scanned,
    options: DeltaOptions,
) -> DeltaInputs:
    kernel = channel_gradients if inputs.per_channel else head_gradients
    return kernel(inputs, padded, prepared, scanned, options)


BACKEND = ChunkedDeltaRule(prepare_chunks, scan, _input_gradients)
