"""The stages of a Django request, in their order."""

from enum import Enum, auto


class VisitStage(Enum):
    """How far a visit has come. It skips the stages that its rules do not need.

    A decided visit waits again if more rules turn out to cover it, or its method changes.
    """

    # No rule covers the request so far, so it has no ticket.
    IDLE = auto()
    # Some of its rules may still wait for the view or the caller.
    WAITING = auto()
    # The rules of its path were all applied on arrival. Its view may have more.
    PATH_DECIDED = auto()
    # No rule waits.
    DECIDED = auto()
    # A rule by address has refused it after authentication. The answer must not reveal the caller.
    ADDRESS_REFUSED = auto()
    # Its outcome is counted. A streamed body can still charge, until the response closes.
    ANSWERED = auto()
