"""One tensor of a source: what a model gets from it, and what a save makes of the trained one."""

from typing import NamedTuple

import numpy as np

from jaxdsa._src.checkpoints.adapter_reading import Change
from jaxdsa._src.checkpoints.inventory import Tensor
from jaxdsa._src.checkpoints.tensors.rounding import (
    Seed,
    holds_all,
    narrow_changes,
    round_stochastically,
    seed_of,
)
from jaxdsa._src.checkpoints.tensors.weights import Weight


class StoredTensor(NamedTuple):
    """All arrays here have the stored tensor's shape.

    Attributes:
      change: What the source's adapter does to it, if anything.
      narrowest: The narrowest type that the model holds it in, or computes with it in.
    """

    tensor: Tensor
    weight: Weight
    change: Change | None = None
    narrowest: np.dtype = np.dtype(np.float32)

    @property
    def seed(self) -> Seed:
        return seed_of(self.tensor.module_name, self.weight.values.read())

    def for_types(self, held_in: np.dtype, computed_in: np.dtype) -> "StoredTensor":
        """A product's cast matters only if the base's values are exact in that narrower type."""
        is_narrowed = self.weight.plain_dtype.itemsize == computed_in.itemsize < held_in.itemsize
        return self._replace(narrowest=computed_in if is_narrowed else held_in)

    def loaded(self) -> np.ndarray:
        """What the model gets, but for a last cast to its parameter's type."""
        if self.change is None:
            return self.weight.read()
        # A plain cast, now or in each product, would round most of the adapter away.
        is_exact = self.narrowest.itemsize >= 4
        return self._merged(np.dtype(np.float32) if is_exact else self.narrowest)

    def is_unchanged(self, values: np.ndarray, held_in: np.dtype) -> np.ndarray:
        """For each weight, whether the model still has what it was given."""
        with np.errstate(over="ignore"):
            given = self.loaded().astype(held_in, copy=False).astype(values.dtype, copy=False)
        return values == given.reshape(values.shape)

    def narrowed(self, values: np.ndarray, held_in: np.dtype, dtype: np.dtype) -> np.ndarray:
        """Trained values in `dtype`, without bias. Unchanged weights keep the source's bits.

        Args:
          values: From the model, with its adapters merged.
          held_in: The type of the model's own parameter.
          dtype: Of the result.
        """
        own = self.weight.dtype
        if self.change is None and holds_all(held_in, own) and holds_all(dtype, own):
            # Unchanged weights are exact in every type here, so no rounding moves them.
            return round_stochastically(values, dtype, self.seed)
        original = self.weight.read() if self.change is None else self._merged(dtype)
        is_unchanged = self.is_unchanged(values, held_in)
        return narrow_changes(
            values, is_unchanged, original.reshape(values.shape), dtype, self.seed
        )

    def _merged(self, dtype: np.dtype) -> np.ndarray:
        assert self.change is not None
        return round_stochastically(self.change.apply(self.weight.read()), dtype, (*self.seed, 1))
