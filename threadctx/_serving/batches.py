"""Runs a batch so that each caller gets the answer, or the error, that it would get alone."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from threadctx._serving.back_end import BackEnd, NotJoined

ROWS_INTERACT = "one row changes another's answer"
UNSTEADY = "the same call gave two answers, so it is random or its weights were changing"
FAILS_JOINED = "calls that work alone fail together"

_MOST_REMEMBERED, _LONGEST_REST = 4096, 1024

_log = logging.getLogger("threadctx")


def padded(rows: int, most: int) -> int:
    """A power of two, or from 8 also half-way to the next."""
    size = 1 << (rows - 1).bit_length()
    return min(size * 3 // 4 if size > 8 and rows <= size * 3 // 4 else size, most)


class Failed:
    """Stands for a result."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Batches:
    def __init__(self, back_end: BackEnd) -> None:
        self._back_end = back_end
        self.refused_at: int | None = None  # the model's version when its rows interacted
        self._varied: Counter[Hashable] = Counter()  # the batches of unlike inputs, for each key
        self._alike: set[Hashable] = set()
        self._version = back_end.version
        self._rest = self._batches_to_rest = 0  # before another check, if one showed nothing
        self.reasons: Counter[str] = Counter()

    def is_refused(self) -> bool:
        return self.refused_at == self._back_end.version

    def run(self, replica: Any, calls: Sequence[Any]) -> list[Any]:
        """A result or a Failed for each."""
        reason = None
        if len(calls) > 1:
            try:
                if self.is_refused():
                    raise NotJoined(ROWS_INTERACT)
                if self._batches_to_rest > 0:
                    self._batches_to_rest -= 1
                    raise NotJoined(UNSTEADY)
                results = self._back_end.run(replica, calls)
                if self._back_end.needs_row_check:
                    self._check_rows(replica, calls, results)
                return results
            except NotJoined as refusal:
                reason = str(refusal)
            except Exception:
                reason = FAILS_JOINED
        outcomes = [self._run_alone(replica, call) for call in calls]
        if reason and not any(type(outcome) is Failed for outcome in outcomes):
            self.reasons[reason] += len(calls)
        return outcomes

    def _run_alone(self, replica: Any, call: Any) -> Any:
        try:
            return self._back_end.run(replica, (call,))[0]
        except BaseException as error:
            return Failed(error)

    def _check_rows(self, replica: Any, calls: Sequence[Any], results: list[Any]) -> None:
        """Checks each key's first batch, and then its 4th, 16th and so on."""
        back_end, key = self._back_end, calls[0].key
        if self._version != back_end.version or len(self._varied) > _MOST_REMEMBERED:
            self._version, self._varied, self._alike = back_end.version, Counter(), set()
        count = self._varied[key] + 1
        if count.bit_length() % 2 == 0 or count & (count - 1):
            self._varied[key] = count
            return
        unlike = (
            n for n, call in enumerate(calls) if not back_end.have_same_inputs(calls[0], call)
        )
        other = next(unlike, None)
        if other is None and key in self._alike:
            return  # equal rows can show nothing more
        version = back_end.version
        if not all(self._is_own(replica, calls, at, results[at]) for at in {0, other or 0}):
            again = back_end.rerun(replica, calls)
            if not all(map(partial(back_end.agree, calls[0], same_kernels=True), results, again)):
                self._rest = self._batches_to_rest = min(2 * self._rest + 1, _LONGEST_REST)
                raise NotJoined(UNSTEADY)
            self.refused_at = version
            _log.warning("A pool has stopped batching, since %s.", ROWS_INTERACT)
            raise NotJoined(ROWS_INTERACT)
        self._alike.add(key)
        self._rest = 0
        self._varied[key] = count - (other is None)

    def _is_own(self, replica: Any, calls: Sequence[Any], at: int, result: Any) -> bool:
        """Among copies of itself a call meets the same kernels, so the two must match closely."""
        back_end, call = self._back_end, calls[at]
        copies = [call if each.rows == call.rows else each for each in calls]
        answers, (alone,) = back_end.rerun(replica, copies), back_end.rerun(replica, [call])
        last = [answer for answer, each in zip(answers, copies) if each is call][-1]
        is_close = partial(back_end.agree, call, result)
        # Another position in the batch may round differently, as another size does.
        return is_close(answers[at], same_kernels=True) and all(
            is_close(other, same_kernels=False) for other in (alone, last)
        )
