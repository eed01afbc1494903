"""Tokens that attend to one another, and to no others."""

from typing import NamedTuple

import numpy as np


class Document(NamedTuple):
    """A text, a chat or a completion as the model reads it.

    Attributes:
      tokens: int32 [tokens].
      trained: bool [tokens]. Whether each token is a target. Nothing predicts a document's first
        token, so packing clears that one.
      turn_ends: The tokens that end the turns trained on here, at which sampling should stop.
    """

    tokens: np.ndarray
    trained: np.ndarray
    turn_ends: tuple[int, ...] = ()
