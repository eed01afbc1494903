"""The length of a row, where the user gives none."""

import collections
import dataclasses
import math
from collections.abc import Iterable

from jaxdsa._src.base.checks import check_integer

LONGEST_ROW = 2**24
_SHORTEST_DEFAULT = 512
# Outliers are at most one document in so many, need rows more than so many times as long as the
# others do, and would fill fewer than so many of those rows.
_OUTLIER_RARITY, _OUTLIER_RATIO, _OUTLIER_ROWS = 100, 8, 10
_FEWEST_WITH_OUTLIERS = 10


@dataclasses.dataclass(frozen=True)
class RowShape:
    """The options of `prepare_data` that have these names."""

    seq_len: int | None
    longest: int
    multiple: int
    padded_to: int

    def __post_init__(self) -> None:
        check_integer("longest", self.longest, minimum=2)
        check_integer("multiple", self.multiple)
        if check_integer("padded_to", self.padded_to) > 1 and self.padded_to % 2:
            raise ValueError(f"padded_to must be 1 or even, got {self.padded_to}.")
        if self.seq_len is None:
            return
        if not 2 <= check_integer("--seq-len", self.seq_len, minimum=None) <= LONGEST_ROW:
            raise ValueError(f"--seq-len must be from 2 to {LONGEST_ROW:,}, got {self.seq_len:,}.")
        if self.seq_len % self._step:
            raise ValueError(f"--seq-len must be a multiple of {self._step}, got {self.seq_len}.")

    @property
    def limit(self) -> int:
        """No row is longer, whatever the documents."""
        return self.seq_len or self._holding(LONGEST_ROW)

    def default_length(self, examples: Iterable[list[int]]) -> tuple[int, int]:
        """The rows' length, and the one that would also hold the outliers.

        Each example is given as the sizes of its documents that rows of `limit` tokens would keep.
        """
        counts: collections.Counter[int] = collections.Counter()
        tokens: collections.Counter[int] = collections.Counter()
        for sizes in filter(None, examples):
            length = self._holding(max(sizes))
            counts[length] += 1
            tokens[length] += max(sizes)
        for_all = max(counts, default=self.limit)
        if counts.total() < _FEWEST_WITH_OUTLIERS:
            return for_all, for_all
        rare = math.ceil(counts.total() / _OUTLIER_RARITY)
        usual = min(x for x in counts if sum(counts[y] for y in counts if y > x) <= rare)
        outliers = {length for length in counts if length > _OUTLIER_RATIO * usual}
        if sum(tokens[length] for length in outliers) >= _OUTLIER_ROWS * for_all:
            return for_all, for_all
        return max(counts.keys() - outliers), for_all

    @property
    def _step(self) -> int:
        return math.lcm(self.multiple, self.padded_to)

    def _holding(self, size: int) -> int:
        power_of_two = 1 << (size - 1).bit_length()
        length = min(max(power_of_two, _SHORTEST_DEFAULT), self.longest, LONGEST_ROW)
        return length + -length % self._step
