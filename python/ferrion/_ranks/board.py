"""Agreement between the hosts of a group, through the store of its process group.

Unlike a collective, a store can say which rank is missing, and it is still usable after a timeout.

Under `torchrun` the store outlives a process group, and even its processes. So the keys of a board lie under
a random name, which rank 0 tells each other rank in answer to a random question. No earlier key can pass for
either.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import exc

_FIRST_NAP, _LONGEST_NAP = 1e-4, 1e-2


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Board:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.failure: exc.RankError | None = None
        """Why the ranks are out of step, until `start_afresh`."""
        self.generation = 0
        """How often it has been started afresh."""
        self._store = store
        self._name, self._round = "", 0

    def start_afresh(self) -> None:
        self.generation, self._name, self._round, self.failure = self.generation + 1, "", 0, None

    def private_store(self, purpose: str) -> Any:
        """A part of the store that only the ranks of this board know. They must have exchanged something."""
        return torch._C._distributed_c10d.PrefixStore(f"ferrion/{self._name}/{purpose}", self._store)

    def exchange(self, topic: str, message: Any, seconds: float) -> list[Any]:
        """Gives every rank's message, which is JSON. `topic` says what they are doing: "to ..."."""
        if self.failure:
            raise self.failure
        self._round += 1
        try:
            self._name = self._name or self._find_name(topic, seconds)
            keys = [self._key(self._round, rank) for rank in range(self.size)]
            self._store.set(keys[self.rank], json.dumps([topic, message]))
            self._await(keys, topic, seconds, self._answer if (self.rank, self._round) == (0, 1) else None)
            posts = list(map(json.loads, self._store.multi_get(keys)))
            # Whoever has posted in this round has read the last.
            self._store.delete_key(self._key(self._round - 1, self.rank))
        except exc.RankError as error:
            self.failure = error
            raise
        except RuntimeError as error:
            cause = f"rank {self.rank} lost the process group's store while it waited {topic}: {error}"
            self.failure = exc.RankError(cause, "Rank 0 or the launcher has ended; see its output.")
            raise self.failure from error
        for rank, (other, _) in enumerate(posts):
            if other != posts[0][0]:
                raise exc.RankDisagreement(f"rank 0 has come {posts[0][0]}, but rank {rank} {other}")
        return [message for _, message in posts]

    def agree(self, topic: str, facts: Mapping[str, Any], seconds: float) -> None:
        """Raises on every rank unless all have the same `facts`."""
        first, *others = self.exchange(topic, facts, seconds)
        for rank, other in enumerate(others, 1):
            for name in facts:
                if other[name] != first[name]:
                    raise exc.RankDisagreement(
                        f"the ranks have come {topic}, but disagree on {name}: "
                        f"rank 0 has {first[name]}, and rank {rank} has {other[name]}"
                    )

    def _key(self, turn: int, rank: int) -> str:
        return f"ferrion/{self._name}/{turn}/{rank}"

    def _question_key(self, rank: int) -> str:
        return f"ferrion/question/{self.generation}/{rank}"

    def _find_name(self, topic: str, seconds: float) -> str:
        random = secrets.token_hex(8)
        if self.rank == 0:
            return random
        self._store.set(self._question_key(self.rank), random)
        self._await([key := f"ferrion/answer/{random}"], topic, seconds)
        return str(self._store.get(key).decode())

    def _answer(self) -> None:
        for rank in range(1, self.size):
            if not self._store.check([self._key(1, rank)]) and self._store.check([self._question_key(rank)]):
                self._store.set(
                    f"ferrion/answer/{self._store.get(self._question_key(rank)).decode()}", self._name
                )

    def _await(
        self, keys: list[str], topic: str, seconds: float, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """`keys` has one for each rank from 0 on."""
        deadline, nap = time.monotonic() + seconds, _FIRST_NAP
        while not self._store.check(keys):
            if meanwhile:
                meanwhile()
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                if late:
                    cause = f"rank {self.rank} waited {seconds:g} s for {name_ranks(late)} {topic}"
                    raise exc.RankTimeout(cause)
            time.sleep(nap)
            nap = min(nap * 1.5, _LONGEST_NAP)
