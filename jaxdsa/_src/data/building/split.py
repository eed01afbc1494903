"""Which documents are held out, where the user names none.

An example's key is a hash of its content. So the keys order the examples at random, whatever the
order of the files, and copies are one group that goes to one side.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jaxdsa._src.data.building.fitting import Fitter
from jaxdsa._src.data.building.spool import KEY_RANGE, SpoolEntry

_ONE_IN = 20
_HELD_OUT_TOKENS, _HELD_OUT_ROWS = 2**17, 4  # The budget is the larger of these.
_MOST_BUDGETS = 8  # A whole document may be this many times the budget.
_MOST_GROUPS = 2**13
_MOST_TAILS = 4


class Split(NamedTuple):
    """By key: what is held out `whole`, and the token at which held-out `tails` of texts begin."""

    whole: frozenset[int]
    tails: dict[int, int]


@dataclasses.dataclass(slots=True)
class _Group:
    key: int
    section: int
    is_text: bool
    size: int  # Of one copy, in tokens.
    total: int = 0  # Of all copies.


def choose_split(entries: Iterable[SpoolEntry], fitter: Fitter) -> Split:
    groups, totals = _lowest_groups(entries, fitter)
    budget = max(_HELD_OUT_TOKENS, _HELD_OUT_ROWS * fitter.length)
    texts = [group for group in groups if group.is_text]
    whole: list[_Group] = []
    if len(groups) > 2 or not texts:  # Of two texts, the user means to train on both.
        eligible = [group for group in groups if group.total <= _MOST_BUDGETS * budget]
        whole = _sample(eligible, totals, budget)
        if not whole:
            parts = 3 if texts else 2
            small = [x for x in eligible if parts * x.total <= totals[x.section]]
            whole = sorted(small, key=lambda group: group.total)[:1]
    if whole:
        return Split(frozenset(group.key for group in whole), {})
    shortest = 1 if len(fitter.start_tokens) else 2
    return Split(frozenset(), _tails(texts[:_MOST_TAILS], budget, shortest))


def _lowest_groups(
    entries: Iterable[SpoolEntry], fitter: Fitter
) -> tuple[list[_Group], collections.Counter[int]]:
    """The groups with the lowest keys, in their order, and the tokens of each section."""
    groups: dict[int, _Group] = {}
    totals: collections.Counter[int] = collections.Counter()
    ceiling = KEY_RANGE
    for entry in entries:
        size = sum(fitter.sizes(entry))
        totals[entry.section] += size
        if size and entry.key < ceiling:
            group = _Group(entry.key, entry.section, entry.is_text, size)
            groups.setdefault(entry.key, group).total += size
        if len(groups) == 2 * _MOST_GROUPS:
            ceiling = sorted(groups)[_MOST_GROUPS]
            groups = {key: group for key, group in groups.items() if key < ceiling}
    return [groups[key] for key in sorted(groups)[:_MOST_GROUPS]], totals


def _sample(groups: list[_Group], totals: collections.Counter[int], budget: int) -> list[_Group]:
    """Those in the lowest twentieth of the keys, or else the first, until the budget is spent."""
    sample: list[_Group] = []
    taken: collections.Counter[int] = collections.Counter()
    for group in groups:
        if sample and group.key >= KEY_RANGE // _ONE_IN:
            break
        # Training keeps any group that is over a tenth of its data, and two thirds in all.
        available = totals[group.section]
        if 10 * group.total > available or 3 * (taken[group.section] + group.total) > available:
            continue
        # Going on to groups that still fit would favour short documents.
        if taken.total() + group.total > budget and 2 * taken.total() >= budget:
            break
        sample.append(group)
        taken[group.section] += group.total
    return sample


def _tails(texts: list[_Group], budget: int, shortest: int) -> dict[int, int]:
    tails = {}
    for text in texts:
        allowed = budget * text.size // (len(texts) * text.total)
        start = text.size - max(min(text.size // _ONE_IN, allowed), shortest)
        if start > 1:
            tails[text.key] = start
    return tails
