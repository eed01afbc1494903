"""The sizes of a DeepSeek-V4 attention layer, and those of the published models."""

import dataclasses
from typing import Literal, Self, get_args

import numpy as np

from jaxdsa._src.base.checks import check_choice, check_integer
from jaxdsa._src.layers.attention.sparse_config import check_config
from jaxdsa._src.sequence.rope import Yarn, rope_frequencies

LayerType = Literal[
    "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
]
WINDOW, SPARSE, HEAVY = get_args(LayerType)
PUBLISHED_RATIOS = {WINDOW: 0, SPARSE: 4, HEAVY: 128}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressedSparseAttentionConfig:
    """Sizes are named as in the published `config.json`. Change one with `dataclasses.replace`.

    Attributes:
      layer_type: What a token sees beside its window. `"sliding_attention"`: nothing.
        `"compressed_sparse_attention"`: the compressed rows that an indexer selects.
        `"heavily_compressed_attention"`: all compressed rows so far.
      hidden_size: The width of the layer's input and output.
      num_attention_heads: H.
      q_lora_rank: The width of the query's latent.
      head_dim: The width of a query, and of the row that is both key and value.
      qk_rope_head_dim: How many of the last channels are rotated, in the indexer too.
      o_groups: The output projection first maps each of these groups of heads on its own.
      o_lora_rank: The width that a group is mapped to.
      sliding_window: The tokens in a window, its own included.
      compress_ratio: Tokens to a compressed row. By default 4 or 128, by the layer's type.
      index_n_heads: The indexer's heads.
      index_head_dim: Their width.
      index_topk: How many compressed rows a token selects.
      index_fp8: Select with `indexer_topk(..., fp8=True)`.
      rope_theta: The base of the rotary frequencies in a layer with only a window.
      compress_rope_theta: Their base for every rotation in the other layers.
      yarn: Their stretch in those, if any. It changes no magnitude.
      rms_norm_eps: Of every norm.
    """

    layer_type: LayerType
    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int
    head_dim: int = 512
    qk_rope_head_dim: int = 64
    o_groups: int = 8
    o_lora_rank: int = 1024
    sliding_window: int = 128
    compress_ratio: int | None = None
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int = 512
    index_fp8: bool = False
    rope_theta: float = 10_000.0
    compress_rope_theta: float = 160_000.0
    yarn: Yarn | None = None
    rms_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        check_choice("layer_type", self.layer_type, PUBLISHED_RATIOS)
        rotated = ["head_dim", "index_head_dim"] if self.has_indexer else ["head_dim"]
        check_config(self, *rotated)
        if self.compress_ratio is not None:
            check_integer("compress_ratio", self.compress_ratio)
        if self.num_attention_heads % self.o_groups:
            raise ValueError(
                f"o_groups must divide the {self.num_attention_heads} heads, got {self.o_groups}."
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, got {self.head_dim}.")

    @property
    def has_indexer(self) -> bool:
        return self.layer_type == SPARSE

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    @classmethod
    def v4_flash(cls, layer: int) -> Self:
        """Layers 0 and 1 have only a window; then sparse and heavily compressed ones take turns.

        Layer 43 is for multi-token prediction, and has only a window.
        """
        return cls(
            layer_type=_published_type(layer, first_two=WINDOW, count=43),
            hidden_size=4096,
            num_attention_heads=64,
            q_lora_rank=1024,
            yarn=Yarn(factor=16, original_length=65_536),
        )

    @classmethod
    def v4_pro(cls, layer: int) -> Self:
        """As `v4_flash`, but layers 0 and 1 are heavily compressed, and the MTP layer is 61."""
        return dataclasses.replace(
            cls.v4_flash(layer),
            layer_type=_published_type(layer, first_two=HEAVY, count=61),
            hidden_size=7168,
            num_attention_heads=128,
            q_lora_rank=1536,
            o_groups=16,
            index_topk=1024,
        )


def _published_type(layer: int, *, first_two: LayerType, count: int) -> LayerType:
    if check_integer("layer", layer, minimum=0) >= count:
        return WINDOW
    if layer < 2:
        return first_two
    return HEAVY if layer % 2 else SPARSE


def ratio_of(config: CompressedSparseAttentionConfig) -> int:
    return config.compress_ratio or PUBLISHED_RATIOS[config.layer_type]


def frequencies_of(config: CompressedSparseAttentionConfig) -> np.ndarray:
    if config.layer_type == WINDOW:
        return rope_frequencies(config.qk_rope_head_dim, config.rope_theta)
    return rope_frequencies(config.qk_rope_head_dim, config.compress_rope_theta, config.yarn)
