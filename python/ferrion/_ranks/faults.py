"""The word in which a kernel tells every rank of its group why it gave up.

From the low bits up: the rank that is blamed, the kind, the rank that gave up, the source line's tag, and
the program. The first two are the *code*, which is 0 for a wait that has succeeded.
"""

from __future__ import annotations

import enum
import zlib

from .. import exc

KIND_SHIFT, RANK_SHIFT, SITE_SHIFT, PROGRAM_SHIFT = 12, 16, 28, 44
MOST_RANKS = NO_RANK = (1 << KIND_SHIFT) - 1
LAST_PROGRAM = (1 << 19) - 1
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
    OVER_CAPACITY = 7
    NO_SUCH_EXPERT = 8
    RACE = 9


def code(kind: Kind, blamed: int = 0) -> int:
    return kind << KIND_SHIFT | blamed


def site(where: exc.Location | None) -> int:
    """A tag that is the same in every process, so that compiled code can be cached."""
    if where is None:
        return 0
    tag = zlib.crc32(f"{where.line}:{where.text}".encode(errors="replace")) % _SITE_MASK + 1
    _sites[tag] = where
    return tag


def error(word: int, seconds: float) -> exc.BaseError:
    blamed, rank = word & NO_RANK, word >> RANK_SHIFT & NO_RANK
    kind, where = Kind(word >> KIND_SHIFT & 15), _sites.get(word >> SITE_SHIFT & _SITE_MASK)
    who = f"program {word >> PROGRAM_SHIFT} of rank {rank}"
    if kind is Kind.LATE:
        awaited = "a signal" if blamed == NO_RANK else f"rank {blamed}"
        return exc.RankTimeout(f"{who} waited {seconds:g} s for {awaited}", location=where)
    if kind is Kind.DISAGREES:
        cause = f"{who} met rank {blamed} in a barrier, but that runs another kernel, shape or config"
        return exc.RankDisagreement(cause, location=where)
    if kind is Kind.PAD_TOO_SMALL:
        return exc.SignalPadTooSmall(f"the signal pad has no room for {who}", location=where)
    if kind is Kind.OVER_CAPACITY:
        cause = f"rank {blamed} is sent more tokens than its capacity"
        return exc.RankError(cause, f"Give `dispatch` a larger one. {exc.RankError.remedy}")
    if kind is Kind.RACE:
        return exc.SimulationFault(
            f"the simulator has found a fault on rank {rank}", "See that rank's own error."
        )
    cause = {
        Kind.NO_SUCH_RANK: f"{who} names a rank that is not in its group",
        Kind.OUT_OF_RANGE: f"{who} reaches past the end of a tensor",
        Kind.NO_SUCH_EXPERT: "a token chooses an expert that no rank has",
        Kind.HOST_FAILED: f"rank {rank} has failed, and will not launch",
    }[kind]
    return exc.RankError(cause, location=None if kind is Kind.NO_SUCH_EXPERT else where)
