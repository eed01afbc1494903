"""The small models over bytes that `train` offers. Saved runs name them: they must not change."""

import dataclasses

from jaxdsa._src.layers.attention.compressed_config import (
    HEAVY,
    SPARSE,
    WINDOW,
    CompressedSparseAttentionConfig,
)
from jaxdsa._src.layers.attention.sparse_config import DeepSeekSparseAttentionConfig
from jaxdsa._src.layers.delta.config import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from jaxdsa._src.layers.feed_forward.config import MlpConfig
from jaxdsa._src.layers.kinds import Config
from jaxdsa._src.models.config import BlockConfig, ModelConfig

BYTE_VOCABULARY = 257  # Each byte, and a token that opens a document.


@dataclasses.dataclass(frozen=True)
class Preset:
    layers: list[Config]
    length: int
    rows: int
    learning_rate: float
    steps: int = 300

    def model_config(self) -> ModelConfig:
        width = self.layers[0].hidden_size
        mlp = MlpConfig(hidden_size=width, intermediate_size=4 * width, gated=False)
        return ModelConfig(
            vocab_size=BYTE_VOCABULARY,
            hidden_size=width,
            blocks=tuple(BlockConfig(layer, mlp) for layer in self.layers),
            rms_norm_eps=1e-6,
            head_bias=True,
            mtp_shares_norm=True,
        )


_TINY = DeepSeekSparseAttentionConfig(
    hidden_size=96,
    num_attention_heads=4,
    q_lora_rank=48,
    kv_lora_rank=32,
    qk_nope_head_dim=16,
    qk_rope_head_dim=16,
    v_head_dim=24,
    index_n_heads=4,
    index_head_dim=16,
    index_topk=16,
)
_TINY_V4 = CompressedSparseAttentionConfig(
    layer_type=SPARSE,
    hidden_size=96,
    num_attention_heads=4,
    q_lora_rank=48,
    head_dim=32,
    qk_rope_head_dim=16,
    o_groups=2,
    o_lora_rank=48,
    sliding_window=8,
    index_n_heads=4,
    index_head_dim=16,
    index_topk=8,
)
# In the small models the kernels see the published widths, and 64 heads.
_SMALL = DeepSeekSparseAttentionConfig(
    hidden_size=512,
    num_attention_heads=64,
    q_lora_rank=256,
    qk_nope_head_dim=32,
    v_head_dim=32,
    index_n_heads=32,
    index_topk=128,
)
_SMALL_V4 = CompressedSparseAttentionConfig(
    layer_type=SPARSE,
    hidden_size=512,
    num_attention_heads=64,
    q_lora_rank=128,
    o_lora_rank=64,
    index_n_heads=32,
    index_topk=64,
)


def _every_kind(sparse: CompressedSparseAttentionConfig, heavy_ratio: int) -> list[Config]:
    heavy = dataclasses.replace(sparse, layer_type=HEAVY, compress_ratio=heavy_ratio)
    return [dataclasses.replace(sparse, layer_type=WINDOW), sparse, heavy]


def _hybrid(sparse: DeepSeekSparseAttentionConfig, heads: int, dim: int) -> list[Config]:
    """Both kinds of delta rule, then one layer that can look anything up."""
    gdn = GatedDeltaNetConfig(
        hidden_size=sparse.hidden_size,
        linear_num_key_heads=heads // 2,
        linear_num_value_heads=heads,
        linear_key_head_dim=dim,
        linear_value_head_dim=dim,
    )
    kda = KimiDeltaAttentionConfig(hidden_size=sparse.hidden_size, num_heads=heads, head_dim=dim)
    return [gdn, kda, sparse]


_FLASH = KimiDeltaAttentionConfig.glm_5_3_flash()
_GLM = dataclasses.replace(DeepSeekSparseAttentionConfig.glm_5(), hidden_size=_FLASH.hidden_size)

PRESETS = {
    "dsa": {
        "tiny": Preset([_TINY] * 2, length=128, rows=8, learning_rate=5e-3, steps=1500),
        "small": Preset([_SMALL] * 4, length=2048, rows=4, learning_rate=1e-3),
        "deepseek-v3.2": Preset([DeepSeekSparseAttentionConfig.deepseek_v32()] * 2, 8192, 1, 1e-4),
        "glm-5": Preset([DeepSeekSparseAttentionConfig.glm_5()] * 2, 8192, 1, 1e-4),
    },
    "v4": {
        "tiny": Preset(
            _every_kind(_TINY_V4, 16), length=128, rows=8, learning_rate=5e-3, steps=1000
        ),
        "small": Preset(_every_kind(_SMALL_V4, 128), length=2048, rows=4, learning_rate=1e-3),
        "v4-flash": Preset(
            [*map(CompressedSparseAttentionConfig.v4_flash, (1, 2, 3))], 8192, 1, 1e-4
        ),
    },
    "hybrid": {
        "tiny": Preset(_hybrid(_TINY, 2, 24), length=128, rows=8, learning_rate=5e-3, steps=600),
        "small": Preset(_hybrid(_SMALL, 8, 128), length=2048, rows=4, learning_rate=1e-3),
        "large": Preset([_FLASH] * 3 + [_GLM], 8192, 1, 1e-4),
    },
}
