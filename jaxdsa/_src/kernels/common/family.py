"""How a family of kernels presents itself. Importing this does not import Pallas."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdsa._src.base.device import Device
from jaxdsa._src.contracts.causal_attention import CausalAttentionBackend
from jaxdsa._src.contracts.costs import Costs
from jaxdsa._src.contracts.decoding import DecodingBackend
from jaxdsa._src.contracts.elementwise import ElementwiseBackend
from jaxdsa._src.contracts.experts import ExpertsBackend
from jaxdsa._src.contracts.gated_delta_rule import GatedDeltaRuleBackend
from jaxdsa._src.contracts.indexer_loss import IndexerLossBackend
from jaxdsa._src.contracts.indexer_topk import IndexerTopkBackend
from jaxdsa._src.contracts.rms_norm import RmsNormBackend
from jaxdsa._src.contracts.sparse_attention import SparseAttentionBackend
from jaxdsa._src.contracts.sparse_mla import SparseMlaBackend
from jaxdsa._src.contracts.stream_reading import StreamReadingBackend


class Kernels(NamedTuple):
    """An operation that a family leaves out goes to the next family, or to the XLA path."""

    attention: SparseMlaBackend | None = None
    dense: CausalAttentionBackend | None = None
    grouped: SparseAttentionBackend | None = None
    topk: IndexerTopkBackend[Any] | None = None
    loss: IndexerLossBackend | None = None
    delta: GatedDeltaRuleBackend[Any] | None = None
    experts: ExpertsBackend | None = None
    elementwise: ElementwiseBackend | None = None
    norm: RmsNormBackend | None = None
    stream_reading: StreamReadingBackend | None = None
    decoding: DecodingBackend | None = None


@dataclasses.dataclass(frozen=True)
class KernelFamily:
    name: str
    description: str  # Completes "the kernels need ...".
    capabilities: str  # A pattern for the compute capabilities that it runs on.
    kinds: str  # A pattern for the names of devices that are not there, and so have no capability.
    oldest_jax: tuple[int, ...]
    load: Callable[[], Kernels]  # Called late: an older JAX cannot import them.
    costs: Costs

    def runs_on(self, device: Device) -> bool:
        if device.compute_capability is None:
            return re.match(self.kinds, device.kind) is not None
        return re.fullmatch(self.capabilities, device.compute_capability) is not None


def beyond_limits(dtype: Any, **widths: tuple[int, int]) -> str | None:
    """The reason for kernels of 16-bit inputs to decline. Each width comes with its limit."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the kernels need bfloat16 or float16 inputs, and these are {jnp.dtype(dtype)}"
    for name, (width, largest) in widths.items():
        if width > largest:
            return f"the kernels take a {name} width of at most {largest}, not {width}"
    return None
