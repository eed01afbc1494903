"""The layers of the gated delta rule: Gated DeltaNet and Kimi Delta Attention."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxdsa._src.base.arrays import wide_type
from jaxdsa._src.contracts.gated_delta_rule import DeltaOptions, GatedDeltaRuleBackend
from jaxdsa._src.layers.common.cache import Appending, CachingLayer, Slot
from jaxdsa._src.layers.common.head_norms import normalise_heads
from jaxdsa._src.layers.common.layer import AttentionAux, KernelMetadata, Parts
from jaxdsa._src.layers.common.projection import fanned_out, project
from jaxdsa._src.layers.delta.config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.delta.convolution import ShortConvolution
from jaxdsa._src.ops.gated_delta_rule.core import delta_backend, recur
from jaxdsa._src.ops.implementation import Implementation
from jaxdsa._src.parallel.context import ContextParallel
from jaxdsa._src.parallel.halo import Halo
from jaxdsa._src.parallel.relayout import in_whole_pieces
from jaxdsa._src.parallel.shards import Shards

_SHARED_SPLITS = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "b_proj"], "_ H"),
    **dict.fromkeys(["q_conv1d", "k_conv1d", "v_conv1d"], "_ _ H"),
    **dict.fromkeys(["A_log", "dt_bias", "o_proj"], "H"),
}


class _Sizes(NamedTuple):
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    decays: int  # In a head.
    lower_bound: float | None
    output_activation: Literal["silu", "sigmoid"]


class DeltaLayer(CachingLayer):
    """A subclass has the projections of the decay and of the output's gate."""

    def __init__(
        self,
        config: Any,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        cp: ContextParallel | None = None,
        implementation: Implementation | None = None,
        kernel_metadata: KernelMetadata | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(config, dtype, cp, implementation)
        parts = Parts(dtype, param_dtype, rngs, kernel_metadata or {}, config.rms_norm_eps)
        sizes, hidden = self._sizes, config.hidden_size
        keys, values = sizes.key_heads * sizes.key_dim, sizes.heads * sizes.value_dim
        self.q_proj = parts.linear("q_proj", hidden, keys)
        self.k_proj = parts.linear("k_proj", hidden, keys)
        self.v_proj = parts.linear("v_proj", hidden, values)
        self.q_conv1d = ShortConvolution(sizes.taps, keys, parts)
        self.k_conv1d = ShortConvolution(sizes.taps, keys, parts)
        self.v_conv1d = ShortConvolution(sizes.taps, values, parts)
        self.b_proj = parts.linear("b_proj", hidden, sizes.heads)
        self.A_log, self.dt_bias = (
            nnx.Param(x.astype(param_dtype)) for x in _initial_gate(sizes, rngs)
        )
        self._add_gates(parts)
        self.o_norm = parts.rms_norm(sizes.value_dim)
        self.o_proj = parts.linear("o_proj", values, hidden)
        parts.check_metadata_was_used()

    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        document_offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, AttentionAux]:
        """Returns the output [B, T, hidden], which is 0 on padding, and an empty `AttentionAux`.

        Args:
          x: [B, T, hidden].
          segment_ids: [B, T]. 0 is padding, and a document is an unbroken run of one other id.
          positions: [B, T]. Not used, so that a model can call all its layers alike.
          document_offsets: [B, capacity + 1], for the `"zigzag_per_document"` layout.
        """
        self._check_input(x, positions)
        return self._on_all_ranks(x, segment_ids, None, document_offsets, self._backend)

    def _backend(self, dtype: Any) -> GatedDeltaRuleBackend[Any]:
        return delta_backend(dtype, self._sizes.key_dim, self._sizes.value_dim, self.implementation)

    @property
    def _sizes(self) -> _Sizes:
        raise NotImplementedError

    def _add_gates(self, parts: Parts) -> None:
        raise NotImplementedError

    def _gates(self, x: jax.Array, copy: jax.Array, heads: int) -> tuple[jax.Array, jax.Array]:
        """The decay's raw input, as `DecayGate` takes it, and from `copy` the output gate's."""
        raise NotImplementedError

    def _on_one_rank(
        self, shards: Shards, x: jax.Array, segment_ids: jax.Array, per_token: None, plan: Any
    ) -> tuple[jax.Array, AttentionAux]:
        # The input is the narrowest array, so it changes layout and lends its halo.
        shards, there, back = in_whole_pieces(shards)
        x, segment_ids = there(x), there(segment_ids)
        # On one rank the halo is only padding, and to join it on would copy x.
        lent = None if shards.axis is None else x, segment_ids
        extended = Halo(shards, self._sizes.taps - 1).extend_pieces(lent)
        return back(self._mix(shards, x, segment_ids, extended, None, plan)[0]), AttentionAux()

    def _slots(self, capacity: int) -> dict[str, Slot]:
        sizes = self._sizes
        return {
            "state": Slot((sizes.heads, sizes.key_dim, sizes.value_dim), "B H", is_wide=True),
            "tail": Slot((sizes.taps - 1, self.config.hidden_size)),  # Of inputs, being narrowest.
        }

    def _plan_to_append(self, dtype: Any, *, selects: bool) -> GatedDeltaRuleBackend[Any]:
        return self._backend(dtype)

    def _append(
        self, shards: Shards, x: jax.Array, new: Appending, indices: Any, cached: Any, plan: Any
    ) -> tuple[jax.Array, AttentionAux, dict[str, jax.Array]]:
        (extended, tail), ids = new.joined(cached["tail"], x), new.real.astype(jnp.int32)
        happened = new.before + jnp.arange(-tail.shape[1], 0)[None] >= 0
        both = extended, jnp.concatenate([happened.astype(jnp.int32), ids], axis=1)
        y, state = self._mix(shards, x, ids, both, cached["state"], plan)
        return y, AttentionAux(), {"state": state, "tail": tail}

    def _mix(
        self,
        shards: Shards,
        x: jax.Array,
        segment_ids: jax.Array,
        with_halo: Any,
        state: Any,
        plan: Any,
    ) -> tuple[jax.Array, Any]:
        """The output, and the last state if a first is given."""
        sizes, held = self._sizes, jax.eval_shape(lambda x: self.k_proj(x), x).shape[-1]
        key_heads = self._own_share(shards, "key heads", sizes.key_heads, sizes.key_dim, held)
        heads, (extended, extended_ids) = key_heads * sizes.heads // sizes.key_heads, with_halo
        copies = fanned_out(x, 6 if extended is None else 3)
        inputs = iter(copies[3:] or fanned_out(extended, 3))
        query, key, value = (
            convolve(project(projection, next(inputs)), extended_ids, plan.elementwise).reshape(
                *x.shape[:2], count, -1
            )
            for projection, convolve, count in (
                (self.q_proj, self.q_conv1d, key_heads),
                (self.k_proj, self.k_conv1d, key_heads),
                (self.v_proj, self.v_conv1d, heads),
            )
        )
        decay, output_gate = self._gates(copies[0], copies[1], heads)
        beta = jax.nn.sigmoid(project(self.b_proj, copies[2]).astype(wide_type(x.dtype)))
        out, final = recur(
            shards,
            (query, key, value, decay, beta),
            segment_ids,
            (self.A_log[...], self.dt_bias[...].reshape(decay.shape[2:])),
            state,
            backend=plan,
            options=DeltaOptions(sizes.key_dim**-0.5, True, sizes.lower_bound),
            returns_state=state is not None,
        )
        gate, activation = output_gate.reshape(out.shape), sizes.output_activation
        out = normalise_heads(plan.elementwise, self.o_norm, out, gate=gate, activation=activation)
        return project(self.o_proj, lax.collapse(out, 2)), final


class GatedDeltaNet(DeltaLayer):
    """The linear attention of Qwen3-Next and Qwen3.5: the delta rule with one decay for each head.

    Queries, keys and values pass a short convolution, and the output a gated RMS norm. The state
    and the convolution restart with each document. The input is the block's normalised one, and
    the residual connection is yours to add.

    Args:
      config: The sizes.
      dtype: Of the computation; by default that of the input and the parameters together.
        The kernels need bfloat16 or float16.
      param_dtype: Of the parameters.
      cp: With it, all token arrays are stored in its layout. Its `exchange` has no effect here.
      implementation: As in `gated_delta_rule`.
      kernel_metadata: For each projection that you name (`"q_proj"`, `"o_proj"`, ...), the
        `kernel_metadata` of its `nnx.Linear`, such as `{"out_sharding": (None, "model")}`.
      rngs: For the initial weights.
    """

    config: GatedDeltaNetConfig
    _CONFIG = GatedDeltaNetConfig
    _SPLIT_BY_HEAD: ClassVar = _SHARED_SPLITS | {"a_proj": "_ H", "z_proj": "_ H"}

    @property
    def _sizes(self) -> _Sizes:
        config = self.config
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        widths = config.linear_key_head_dim, config.linear_value_head_dim
        return _Sizes(
            *heads, *widths, config.linear_conv_kernel_dim, 1, None, config.output_gate_type
        )

    def _add_gates(self, parts: Parts) -> None:
        hidden, sizes = self.config.hidden_size, self._sizes
        self.a_proj = parts.linear("a_proj", hidden, sizes.heads)
        self.z_proj = parts.linear("z_proj", hidden, sizes.heads * sizes.value_dim)

    def _gates(self, x: jax.Array, copy: jax.Array, heads: int) -> tuple[jax.Array, jax.Array]:
        return project(self.a_proj, x), project(self.z_proj, copy)


class KimiDeltaAttention(DeltaLayer):
    """The linear attention of Kimi Linear and GLM-5.3-Flash: a decay for each channel of a head.

    It takes the same arguments as `GatedDeltaNet`, and is called in the same way.
    """

    config: KimiDeltaAttentionConfig
    _CONFIG = KimiDeltaAttentionConfig
    _SPLIT_BY_HEAD: ClassVar = _SHARED_SPLITS | {"f_b_proj": "_ H", "g_b_proj": "_ H"}

    @property
    def _sizes(self) -> _Sizes:
        config, heads, dim = self.config, self.config.num_heads, self.config.head_dim
        taps = config.short_conv_kernel_size
        return _Sizes(heads, heads, dim, dim, taps, dim, config.gate_lower_bound, "sigmoid")

    def _add_gates(self, parts: Parts) -> None:
        hidden, heads, dim = self.config.hidden_size, self.config.num_heads, self.config.head_dim
        self.f_a_proj = parts.linear("f_a_proj", hidden, dim)
        self.f_b_proj = parts.linear("f_b_proj", dim, heads * dim)
        self.g_a_proj = parts.linear("g_a_proj", hidden, dim)
        self.g_b_proj = parts.linear("g_b_proj", dim, heads * dim)

    def _gates(self, x: jax.Array, copy: jax.Array, heads: int) -> tuple[jax.Array, jax.Array]:
        decay = project(self.f_b_proj, project(self.f_a_proj, x)).reshape(*x.shape[:2], heads, -1)
        return decay, project(self.g_b_proj, project(self.g_a_proj, copy))


def _initial_gate(sizes: _Sizes, rngs: nnx.Rngs) -> tuple[jax.Array, jax.Array]:
    """A_log and dt_bias, with memories from about one token to about a thousand."""
    logs = math.log(0.001), math.log(0.1)
    step = jnp.exp(jax.random.uniform(rngs.params(), [sizes.heads * sizes.decays], float, *logs))
    if sizes.lower_bound is not None:
        return jnp.zeros(sizes.heads), jax.scipy.special.logit(step)
    rate = jax.random.uniform(rngs.params(), [sizes.heads], float, 1, 16)
    return jnp.log(rate), jnp.log(jnp.expm1(step))
