"""What a language model is made of."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from jaxdsa._src.base.checks import check_sizes
from jaxdsa._src.layers.attention.compressed_config import CompressedSparseAttentionConfig, ratio_of
from jaxdsa._src.layers.attention.dense_config import HeadNorm
from jaxdsa._src.layers.common.streams import GatedStreamsConfig, StreamsConfig
from jaxdsa._src.layers.feed_forward.config import ExpertsConfig, MlpConfig
from jaxdsa._src.layers.kinds import Config

_LONGEST_PERIOD = 8


class BlockConfig(NamedTuple):
    attention: Config
    mlp: MlpConfig | ExpertsConfig

    @property
    def selects(self) -> bool:
        return getattr(self.attention, "has_indexer", False)

    @property
    def tokens_per_key(self) -> int:
        """Of the keys that it selects."""
        layer: Any = self.attention
        is_v4 = isinstance(layer, CompressedSparseAttentionConfig)
        return ratio_of(layer) if is_v4 else layer.indexer.block_size

    @property
    def selected_keys(self) -> int:
        """In one list."""
        layer: Any = self.attention
        is_v4 = isinstance(layer, CompressedSparseAttentionConfig)
        return layer.index_topk if is_v4 else layer.indexer.slots

    @property
    def routes_by_token(self) -> bool:
        return getattr(self.mlp, "selects_by", None) == "token"


class BlockRun(NamedTuple):
    """From layer `first` on, `period` is repeated. It has kinds of block, and their counts."""

    first: int
    period: tuple[tuple[BlockConfig, int], ...]
    repeats: int

    @property
    def span(self) -> int:
        return sum(count for _, count in self.period)

    def layers(self, place: int) -> list[int]:
        """The numbers of the layers at one place of the period."""
        start = self.first + sum(count for _, count in self.period[:place])
        starts = range(start, start + self.repeats * self.span, self.span)
        return [first + n for first in starts for n in range(self.period[place][1])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    blocks: tuple[BlockConfig, ...]
    mtp_blocks: tuple[BlockConfig, ...] = ()  # Those that predict further tokens.
    rms_norm_eps: float
    norm: HeadNorm | None = "plain"
    tie_word_embeddings: bool = False
    streams: StreamsConfig | GatedStreamsConfig | None = None
    head_bias: bool = False
    mtp_shares_norm: bool = False  # They then read the state before that last norm.

    def __post_init__(self) -> None:
        check_sizes(self)

    @property
    def mtp_depth(self) -> int:
        return len(self.mtp_blocks)

    @property
    def all_blocks(self) -> tuple[BlockConfig, ...]:
        return self.blocks + self.mtp_blocks

    @property
    def runs(self) -> list[BlockRun]:
        """Each is the one that spares the most blocks a program of their own."""
        rest = tuple((block, len([*same])) for block, same in itertools.groupby(self.blocks))
        runs, first = [], 0
        while rest:
            found = []
            for size in range(1, min(_LONGEST_PERIOD, len(rest)) + 1):
                repeats = 1
                while rest[repeats * size : (repeats + 1) * size] == rest[:size]:
                    repeats += 1
                found.append(BlockRun(first, rest[:size], repeats))
            runs.append(run := max(found, key=lambda run: (run.repeats - 1) * len(run.period)))
            first, rest = first + run.repeats * run.span, rest[run.repeats * len(run.period) :]
        return runs + [
            BlockRun(first + n, ((block, 1),), 1) for n, block in enumerate(self.mtp_blocks)
        ]
