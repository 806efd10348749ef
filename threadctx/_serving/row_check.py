"""Runs a batch, and now and then checks that each caller got the answer that it would get alone."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from threadctx._serving.backend import Backend, NotJoined

ROWS_INTERACT = "one row changes another's answer"
UNSTEADY = "the same call gave two answers, so it is random or its weights were changing"

_MAX_KEYS, _MAX_BACKOFF = 4096, 1024

_log = logging.getLogger("threadctx")


class RowCheck:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._version = backend, backend.version
        self.refused_at: int | None = None  # the model's version when its rows interacted
        self._varied: Counter[Hashable] = Counter()  # the batches of unlike inputs, for each key
        self._alike: set[Hashable] = set()
        self._backoff = self._batches_to_skip = 0  # before another check, if one showed nothing

    def refuses(self) -> bool:
        return self.refused_at == self._backend.version

    def run(self, replica: Any, calls: Sequence[Any]) -> list[Any]:
        if self.refuses():
            raise NotJoined(ROWS_INTERACT)
        if self._batches_to_skip > 0:
            self._batches_to_skip -= 1
            raise NotJoined(UNSTEADY)
        results = self._backend.run(replica, calls)
        if self._backend.needs_row_check:
            self._check_rows(replica, calls, results)
        return results

    def _check_rows(self, replica: Any, calls: Sequence[Any], results: list[Any]) -> None:
        """Checks each key's first batch, and then its 4th, 16th and so on."""
        backend, key = self._backend, calls[0].key
        if self._version != backend.version or len(self._varied) > _MAX_KEYS:
            self._version, self._varied, self._alike = backend.version, Counter(), set()
        count = self._varied[key] + 1
        if count.bit_length() % 2 == 0 or count & (count - 1):
            self._varied[key] = count
            return
        unlike = (n for n, call in enumerate(calls) if not backend.have_same_inputs(calls[0], call))
        other = next(unlike, None)
        if other is None and key in self._alike:
            return  # equal rows can show nothing more
        version = backend.version
        if not all(self._is_own(replica, calls, at, results[at]) for at in {0, other or 0}):
            again = backend.rerun(replica, calls)
            if not all(map(partial(backend.agree, calls[0], same_kernels=True), results, again)):
                self._backoff = self._batches_to_skip = min(2 * self._backoff + 1, _MAX_BACKOFF)
                raise NotJoined(UNSTEADY)
            self.refused_at = version
            _log.warning("A pool has stopped batching, since %s.", ROWS_INTERACT)
            raise NotJoined(ROWS_INTERACT)
        self._alike.add(key)
        self._backoff = 0
        self._varied[key] = count - (other is None)

    def _is_own(self, replica: Any, calls: Sequence[Any], at: int, result: Any) -> bool:
        """Among copies of itself a call meets the same kernels, so the two must match closely."""
        backend, call = self._backend, calls[at]
        copies = [call if each.rows == call.rows else each for each in calls]
        answers, (alone,) = backend.rerun(replica, copies), backend.rerun(replica, [call])
        last = [answer for answer, each in zip(answers, copies) if each is call][-1]
        is_close = partial(backend.agree, call, result)
        # Another position in the batch may round differently, as another size does.
        return is_close(answers[at], same_kernels=True) and all(
            is_close(other, same_kernels=False) for other in (alone, last)
        )
