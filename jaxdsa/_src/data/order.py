"""Which stored row comes at each place of each epoch."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence

_ROUNDS = 8


class Order:
    """Sections of `sizes` rows lie one after another, and share each epoch by their `weights`.

    A section is gone through whole before any of its rows comes again, from one epoch to the next.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self._sizes, self.quotas = sizes, list(sizes)
        if weights:
            shares = [weight / max(weights) for weight in weights]
            self.quotas = [max(round(sum(sizes) * x / sum(shares)), 1) for x in shares]
        self.rows_in_epoch = sum(self.quotas)
        self._first_rows = [0, *itertools.accumulate(sizes)]
        self._first_slots = [0, *itertools.accumulate(self.quotas)]

    def row(self, seed: int, epoch: int, place: int) -> int:
        slot = shuffled(place, self.rows_in_epoch, f"{seed} {epoch}")
        section = bisect.bisect_right(self._first_slots, slot) - 1
        taken = epoch * self.quotas[section] + slot - self._first_slots[section]
        passes, number = divmod(taken, self._sizes[section])
        number = shuffled(number, self._sizes[section], f"{seed} {section} {passes}")
        return self._first_rows[section] + number


def shuffled(number: int, count: int, seed: str) -> int:
    """Where a random permutation of `range(count)` takes `number`.

    It is a Feistel network with cycle walking. That needs no table of all rows, and does not change
    with NumPy's version, as its generators may.
    """
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for step in range(_ROUNDS):
            noise = hashlib.blake2b(f"{seed} {step} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        number = left << bits | right
        if number < count:
            return number
