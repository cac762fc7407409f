"""The stages of a Django request's visit, in their order.

A visit skips the stages that its rules do not need. A decided one waits again if more rules turn
out to cover it, or its method changes.
"""

from typing import NewType

# Not an enum: a request reads its stage often, and Python 3.11 is slow to look up a member.
VisitStage = NewType("VisitStage", str)

# No rule covers the request so far, so it has no ticket.
IDLE = VisitStage("idle")
# Some of its rules may still wait for the view or the caller.
WAITING = VisitStage("waiting")
# The rules of its path were all applied on arrival. Its view may have more.
PATH_DECIDED = VisitStage("path decided")
# No rule waits.
DECIDED = VisitStage("decided")
# A rule by address has refused it after authentication. The answer must not reveal the caller.
ADDRESS_REFUSED = VisitStage("address refused")
# Its outcome is counted. A streamed body can still charge, until the response closes.
ANSWERED = VisitStage("answered")
