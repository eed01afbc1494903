"""Tokenised documents, packed once into rows on disk."""

import collections
import dataclasses
import functools
import hashlib
import heapq
import itertools
import json
import os
import pathlib
import pickle
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import filelock
import numpy as np

from jaxdsa._src.training.batches import FIRST, TRAINED, Cursor, LazyRow, coded, pack, split_codes

Parts = Iterable[tuple[np.ndarray, bool]]  # As `Encoder.encode` gives them.

# These decide the rows, so a saved run depends on them.
_WINDOW_TOKENS, _WINDOW_ROWS = 2**20, 64
_HOLD_OUT_EVERY, _HELD_OUT_TOKENS, _HELD_OUT_ROWS = 20, 2**17, 4
_SHORTEST_DEFAULT = 512


@dataclasses.dataclass(frozen=True)
class RowShape:
    length: int | None  # By default the power of two that holds every document, up to `longest`.
    longest: int
    multiple: int
    padded_to: int

    def length_for(self, tokens: int) -> int:
        length = min(max(1 << (tokens - 1).bit_length(), _SHORTEST_DEFAULT), self.longest)
        return self.length or length + -length % self.multiple


class PackedRows:
    """Each process reads only the rows that its devices need."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self.summary = folder, json.loads((folder / "summary.json").read_bytes())
        self.length, self.digest = self.summary["length"], self.summary["digest"]
        self._files = {name: (folder / name).open("rb") for name in ("training", "held_out")}

    @classmethod
    def prepared(
        cls,
        cache: pathlib.Path,
        recipe: Any,
        stamps: Any,
        shape: RowShape,
        read: Callable[[], tuple[Parts, Parts | None]],
    ) -> "PackedRows":
        """`read` gives the training and held-out parts. It runs unless the rows are in the cache.

        A recipe has one folder, which is made anew when the `stamps` of its files change. Of
        several processes, one makes it and the others wait.
        """
        folder = cache / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            for killed in folder.glob("draft*"):
                shutil.rmtree(killed)
            for summary in folder.glob("*/summary.json"):
                rows = cls(summary.parent)
                wanted = [stamps, shape.length_for(rows.summary["longest"]), shape.padded_to]
                if rows.summary["made_from"] == wanted:
                    return rows
            with tempfile.TemporaryDirectory(dir=folder, prefix="draft") as draft:
                made = _write(pathlib.Path(draft), shape, *read())
                made["made_from"] = [stamps, made["length"], shape.padded_to]
                final = folder / f"{made['length']}-{shape.padded_to}"
                final.mkdir(exist_ok=True)
                (final / "summary.json").unlink(missing_ok=True)
                pathlib.Path(draft, "summary.json").write_text(json.dumps(made))
                for name in "training", "held_out", "summary.json":
                    os.replace(pathlib.Path(draft, name), final / name)
            return cls(final)

    @property
    def rows_in_epoch(self) -> int:
        return self.summary["training"]["rows"]

    def training(self, seed: int, start: Cursor) -> Iterator[tuple[LazyRow, Cursor]]:
        """Endless, each with the cursor after it. A cursor's groups are epochs."""
        for epoch in itertools.count(start.groups):
            order = np.random.default_rng([seed, epoch]).permutation(self.rows_in_epoch)
            for place in range(start.rows if epoch == start.groups else 0, len(order)):
                row = functools.partial(self._row, "training", int(order[place]))
                yield row, Cursor(epoch, place + 1)

    def held_out(self, batch_size: int) -> Iterator[LazyRow]:
        numbers = range(self.summary["held_out"]["rows"])
        return (functools.partial(self._row, "held_out", number) for number in numbers)

    def describe(self) -> str:
        counts = collections.Counter(self.summary["training"])
        fill = counts["tokens"] / (counts["rows"] * self.length)
        lines = [
            f"data: {counts['documents']:,} documents, as {counts['rows']:,} rows of "
            f"{self.length:,} tokens, {fill:.1%} full; {counts['targets']:,} tokens are trained on",
            f"held out: {self.summary['held_out']['targets']:,} tokens to predict",
        ]
        for name, label in ("training", "documents"), ("held_out", "held-out documents"):
            fates = {fate: self.summary[name].get(fate) for fate in _FATES}
            lines += (f"{count:,} {label} {_FATES[x]}" for x, count in fates.items() if count)
        return "\n".join([*lines, f"rows are kept in {self.folder}"])

    def _row(self, name: str, number: int) -> np.ndarray:
        size = 4 * self.length
        return np.frombuffer(os.pread(self._files[name].fileno(), size, number * size), "<i4")


_FATES = {
    "split": "were split, being longer than a row",
    "cut": "lost their ends, being chats or completions longer than a row",
    "long_prompt": "were dropped, as their prompts fill a row",
    "no_answer": "were dropped, having no turn of the assistant and no token to predict",
}


def _write(folder: pathlib.Path, shape: RowShape, parts: Parts, apart: Parts | None) -> Any:
    counts: Any = {name: collections.Counter() for name in ("training", "held_out")}
    with tempfile.TemporaryFile(dir=folder) as spool:
        # The rows' length may depend on all documents.
        sizes = [_spool(some, spool) for some in (apart or [], parts)]
        length = shape.length_for(longest := max(longest for _, longest in sizes))
        spool.seek(0)
        held_out, pieces = (
            _pieces((pickle.load(spool) for _ in range(count)), length, counts[name])
            for name, (count, _) in zip(("held_out", "training"), sizes, strict=True)
        )
        sets: Any = {"held_out": held_out, "training": pieces}
        if apart is None:
            kept: list[Any] = []
            most = max(_HELD_OUT_TOKENS, _HELD_OUT_ROWS * length)
            sets = {"training": _holding_out(pieces, kept, most), "held_out": (x[2] for x in kept)}
        digest = hashlib.sha256()
        for name, some in sets.items():
            with (folder / name).open("wb") as file:
                for rows in _packed(some, length, shape.padded_to):
                    file.write(stored := rows.astype("<i4").tobytes())
                    digest.update(stored)
                    roles = split_codes(rows)[1]
                    counts[name].update(rows=len(rows), tokens=int(np.count_nonzero(roles)))
                    counts[name].update(targets=int((roles == TRAINED).sum()))
            digest.update(name.encode())
    for name, own in counts.items():
        if not own["rows"]:
            reasons = [f"{own[fate]:,} documents {x}" for fate, x in _FATES.items() if own[fate]]
            what = "train on" if name == "training" else "hold out"
            why = "; ".join(reasons) or "the data fits in one row. Give more, or --held-out"
            raise ValueError(f"Nothing is left to {what}, in rows of {length} tokens: {why}.")
    return counts | {"length": length, "longest": longest, "digest": digest.hexdigest()}


def _spool(parts: Parts, spool: IO[bytes]) -> tuple[int, int]:
    """How many parts there are, and the tokens of the longest document."""
    count = size = longest = 0
    for codes, is_text in parts:
        pickle.dump((codes, is_text), spool)
        size = len(codes) + (0 if _opens(codes) else size)
        count, longest = count + 1, max(longest, size)
    return count, longest


def _opens(codes: np.ndarray) -> bool:
    return not len(codes) or split_codes(codes[0])[1] == FIRST


def _pieces(parts: Parts, length: int, counts: Any) -> Iterator[np.ndarray]:
    """Each fits in a row, and has a token to predict."""
    rest, was_split = np.zeros(0, np.int32), False
    for codes, is_text in parts:
        if _opens(codes):
            yield from [rest] * (len(rest) > 1)
            rest, was_split = rest[:0], False
            counts["documents"] += 1
        targets = np.flatnonzero(split_codes(codes)[1] == TRAINED)
        if not len(targets) and _opens(codes):
            counts["no_answer"] += 1
        elif is_text:
            rest = np.concatenate([rest, codes])
            while len(rest) > length:
                counts["split"], was_split = counts["split"] + (not was_split), True
                yield rest[:length].copy()
                rest = rest[length:]
                rest[0] = coded(split_codes(rest[0])[0], FIRST)
        elif targets[0] >= length:
            counts["long_prompt"] += 1
        else:
            counts["cut"] += int(targets[-1] >= length)
            yield codes[: targets[targets < length][-1] + 1].copy()
    yield from [rest] * (len(rest) > 1)


def _holding_out(pieces: Iterable[np.ndarray], kept: list[Any], most: int) -> Iterator[np.ndarray]:
    """Moves every twentieth into `kept`. Beyond `most` tokens, a random one of those comes back."""
    size = 0
    for number, piece in enumerate(pieces):
        if number % _HOLD_OUT_EVERY != 1:
            yield piece
            continue
        heapq.heappush(kept, (zlib.crc32(str(number).encode()), number, piece))
        size += len(piece)
        while size > most:
            size -= len(back := heapq.heappop(kept)[2])
            yield back


def _packed(pieces: Iterable[np.ndarray], length: int, padded_to: int) -> Iterator[np.ndarray]:
    window: list[np.ndarray] = []
    size = 0
    for piece in itertools.chain(pieces, [None]):
        if piece is not None:
            window.append(piece)
            size += len(piece)
        if window and (piece is None or size >= max(_WINDOW_TOKENS, _WINDOW_ROWS * length)):
            yield pack(window, length, padded_to, "best_fit", limited=padded_to > 1)
            window, size = [], 0
