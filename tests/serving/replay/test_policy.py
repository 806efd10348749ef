import itertools
from types import SimpleNamespace

import pytest

from threadctx._serving.replay import cache as cache_module
from threadctx._serving.replay.cache import TOO_RARE, GraphCache, NotRecorded
from threadctx._serving.replay.policy import Action, History, Purpose, Safety, decide


def test_the_whole_table():
    table = {case: decide(*case) for case in itertools.product(Safety, History, Purpose)}
    replayed = {case[:2] for case, action in table.items() if action is Action.REPLAY}
    recorded = {case for case, action in table.items() if action is Action.RECORD}
    assert replayed == {(Safety.SAFE, History.RECORDED)}
    assert all(table[Safety.SAFE, History.RECORDED, each] is Action.REPLAY for each in Purpose)
    assert {safety for safety, _, _ in recorded} == {Safety.SAFE, Safety.UNKNOWN}
    assert {case[1:] for case in recorded} == {
        (History.FREQUENT, Purpose.SERVE),
        *((each, Purpose.WARM_UP) for each in (History.RARE, History.FREQUENT, History.FAILED)),
    }


def recording(*parts, uses=itertools.count()):  # noqa: B008
    return SimpleNamespace(memory=parts, last_used=next(uses))


def part(size):
    return SimpleNamespace(size=size)


def calls_until_recorded(cache, key):
    actions = (cache.action_for(key, Safety.SAFE, Purpose.SERVE) for _ in itertools.count())
    return 1 + next(n for n, action in enumerate(actions) if action is Action.RECORD)


def test_the_third_call_is_recorded():
    cache = GraphCache(100)
    assert (cache.skip_reason("a"), calls_until_recorded(cache, "a")) == (TOO_RARE, 3)
    cache.add("a", recording(part(1)))
    assert cache.action_for("a", Safety.SAFE, Purpose.SERVE) is Action.REPLAY


def test_a_failure_is_tried_again_much_later():
    cache = GraphCache(100)
    cache.note_failure("a", "no memory")
    assert (cache.skip_reason("a"), calls_until_recorded(cache, "a")) == ("no memory", 259)


def test_the_least_recently_used_go_first_and_shared_memory_counts_once():
    cache, shared = GraphCache(100), part(70)
    for key in "abc":
        cache.add(key, recording(part(10), shared))
    cache.recordings["a"].last_used = recording().last_used
    cache.add("d", recording(part(10), shared))
    assert (sorted(cache.recordings), cache.memory()) == (["a", "c", "d"], 100)
    with pytest.raises(NotRecorded, match="no memory"):
        cache.add("huge", recording(part(500)))
    assert len(cache.recordings) == 3


def test_drops_double_the_wait_until_a_recording_has_paid(monkeypatch):
    cache, waits = GraphCache(1), []
    for key in range(10):
        waits.append(calls_until_recorded(cache, key))
        cache.add(key, recording(part(1)))
    assert waits == [3, 3, 6, 12, 24, 48, 96, 192, 256, 256]
    later = cache_module.launches() + 2048
    monkeypatch.setattr(cache_module, "launches", lambda: later)
    cache.keep_newest(0)
    assert calls_until_recorded(cache, "new") == 3
