"""The models that `jaxdsa train` offers."""

import dataclasses

from jaxdsa._src.layers.sparse_config import DeepSeekSparseAttentionConfig as Config


@dataclasses.dataclass(frozen=True)
class Preset:
    attention: Config
    layers: int
    length: int
    rows: int
    steps: int
    learning_rate: float


PRESETS = {
    "tiny": Preset(
        Config(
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
        ),
        layers=2,
        length=128,
        rows=8,
        steps=500,
        learning_rate=5e-3,
    ),
    # The kernels see the published widths: 64 heads of 576/512, and 32 index heads of 128.
    "small": Preset(
        Config(
            hidden_size=512,
            num_attention_heads=64,
            q_lora_rank=256,
            qk_nope_head_dim=32,
            v_head_dim=32,
            index_n_heads=32,
            index_topk=128,
        ),
        layers=4,
        length=2048,
        rows=4,
        steps=300,
        learning_rate=1e-3,
    ),
    "deepseek-v3.2": Preset(Config.deepseek_v32(), 2, 8192, rows=1, steps=300, learning_rate=1e-4),
    "glm-5": Preset(Config.glm_5(), 2, 8192, rows=1, steps=300, learning_rate=1e-4),
}
