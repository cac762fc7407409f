"""What became of each request. Features read this in the background, to count and to learn."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.rule import Rule


class Credentials(IntEnum):
    """What a request that was counted as anonymous had to show."""

    NONE = 0
    UNCHECKED = 1  # A token in a header, for a view that may check it by itself.
    VERIFIED = 2  # DRF or Ninja has accepted them, but they name no client.


@dataclass(slots=True)
class Event:
    """One request's outcome."""

    at: float
    rules: tuple[Rule, ...]  # Those that were applied.
    caller: Caller
    decision: Decision  # Empty for a request that was admitted far from any limit.
    # What the request asked for, including what was refused, where that is not the rule's cost.
    asked: Mapping[Rule, int]
    lockouts: tuple[Decision, ...] = ()  # Those that its failed login has started.
    method: str = ""
    route: str = ""
    status: int = 0  # Of the response, if there was one.
    credentials: Credentials = Credentials.NONE
    covering: tuple[Rule, ...] = ()  # Also the rules that its `only_with` has skipped.
    is_request: bool = True  # False for a later correction, which has only a change in `asked`.
