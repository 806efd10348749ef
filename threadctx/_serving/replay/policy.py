"""Decides whether a call is run, recorded or replayed. It acts on nothing."""

from __future__ import annotations

from enum import Enum, auto


class Safety(Enum):
    """What the library's own analysis says of recording the call."""

    SAFE = auto()
    UNKNOWN = auto()  # until the call has been traced
    UNSAFE = auto()


class History(Enum):
    """What the cache knows of calls with the same key."""

    RARE = auto()
    FREQUENT = auto()
    FAILED = auto()  # recording it failed not long ago
    RECORDED = auto()


class Purpose(Enum):
    SERVE = auto()
    WARM_UP = auto()


class Action(Enum):
    RUN = auto()
    RECORD = auto()  # and run it meanwhile
    REPLAY = auto()


def decide(safety: Safety, history: History, purpose: Purpose) -> Action:
    if safety is Safety.UNSAFE:
        return Action.RUN
    if history is History.RECORDED:
        return Action.REPLAY if safety is Safety.SAFE else Action.RUN
    if purpose is Purpose.WARM_UP or history is History.FREQUENT:
        return Action.RECORD
    return Action.RUN
