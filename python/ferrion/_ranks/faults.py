"""The word in which a kernel tells every rank of its group why it gave up.

From the low bits up: the rank that is blamed, the kind, the rank that gave up, the source line's tag, and
the program. The first two are the *code*, which is 0 for a wait that has succeeded.
"""

from __future__ import annotations

import enum
import zlib

from .. import exc

KIND_SHIFT, RANK_SHIFT, SITE_SHIFT, PROGRAM_SHIFT = 12, 15, 27, 43
MOST_RANKS = NO_RANK = (1 << KIND_SHIFT) - 1
LAST_PROGRAM = (1 << 20) - 1
_SITE_MASK = (1 << (PROGRAM_SHIFT - SITE_SHIFT)) - 1

_sites: dict[int, exc.Location] = {}


class Kind(enum.IntEnum):
    """Only the first is worth waiting on, so the greatest code of several decides."""

    LATE = 1
    DISAGREES = 2
    PAD_TOO_SMALL = 3
    NO_SUCH_RANK = 4
    OUT_OF_RANGE = 5
    HOST_FAILED = 6


def code(kind: Kind, blamed: int = 0) -> int:
    return kind << KIND_SHIFT | blamed


def site(where: exc.Location | None) -> int:
    """A tag that is the same in every process, so that compiled code can be cached."""
    if where is None:
        return 0
    tag = zlib.crc32(f"{where.line}:{where.text}".encode(errors="replace")) % _SITE_MASK + 1
    _sites[tag] = where
    return tag


def error(word: int, seconds: float) -> exc.RankError:
    blamed, rank = word & NO_RANK, word >> RANK_SHIFT & NO_RANK
    kind, where = Kind(word >> KIND_SHIFT & 7), _sites.get(word >> SITE_SHIFT & _SITE_MASK)
    who = f"program {word >> PROGRAM_SHIFT} of rank {rank}"
    if kind is Kind.LATE:
        awaited = "a signal" if blamed == NO_RANK else f"rank {blamed}"
        return exc.RankTimeout(f"{who} waited {seconds:g} s for {awaited}", location=where)
    if kind is Kind.DISAGREES:
        cause = f"{who} met rank {blamed} in a barrier, but that runs another kernel, shape or config"
        return exc.RankDisagreement(cause, location=where)
    if kind is Kind.PAD_TOO_SMALL:
        return exc.SignalPadTooSmall(f"the signal pad has no room for {who}", location=where)
    cause = {
        Kind.NO_SUCH_RANK: f"{who} names a rank that is not in its group",
        Kind.OUT_OF_RANGE: f"{who} reaches past the end of a tensor",
        Kind.HOST_FAILED: f"rank {rank} has failed, and will not launch",
    }[kind]
    return exc.RankError(cause, location=where)
