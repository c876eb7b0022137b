"""Cuts a long text, or a long run of token ids, into blocks by content-defined chunking.

A cut depends only on what lies just before it. So an insertion changes the blocks around it and no others, and the rest
stay in their splits. The constants here decide those splits, so they must never change.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tunegate.records import OPENING

Codes = NDArray[np.uint32]
_LEAST, _SPACING, _MOST = 1024, 3072, 16384
_WINDOW = 32


def cut(chunks: Iterable[Codes], breaks: Sequence[int] = ()) -> Iterator[Codes]:
    """Yield the blocks of a stream of codes. Each cut moves to just after a nearby code in `breaks`, if any."""
    rest = np.empty(0, np.uint32)
    for chunk in chain(chunks, [None]):
        rest = rest if chunk is None else np.concatenate([rest, chunk])
        marks = np.flatnonzero(window_hashes(rest) % np.uint64(_SPACING) == 0) + _WINDOW
        start = 0
        while len(rest) - start > (0 if chunk is None else _MOST + 2 * OPENING):
            end = int(min([start + _MOST, *marks[marks.searchsorted(start + _LEAST) :][:1]]))
            near = (np.flatnonzero(rest[end : end + OPENING] == code) for code in breaks)
            end += next((int(found[0]) + 1 for found in near if len(found)), 0)
            end = end if len(rest) - end >= OPENING else len(rest)
            yield rest[start:end]
            start = end
        rest = rest[start:]


def window_hashes(codes: Codes) -> NDArray[np.uint64]:
    """A hash of every 32 consecutive codes. Each round joins two hashes of half the length."""
    hashes = codes.astype(np.uint64) + np.uint64(1)
    for half in (1, 2, 4, 8, 16):
        hashes = (hashes[:-half] * np.uint64(0x9E3779B97F4A7C15) + hashes[half:]) * np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def codes_of(text: str) -> Codes:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
