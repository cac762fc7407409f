"""Signals for a site's own monitoring. A receiver that raises is logged, and breaks nothing."""

import logging
from typing import Any

from django.dispatch import Signal

from ratelimit_app.request.log import LineBudget

_failures = LineBudget()


class _Signal(Signal):
    """A signal that logs a failing receiver once a minute, and not each time."""

    def _log_robust_failure(self, receiver: Any, err: Exception) -> None:
        # Django would log, and so mail the admins, once for each request of a flood.
        name = getattr(receiver, "__qualname__", "A receiver")
        if _failures.take(name) is not None:
            logging.getLogger("ratelimit_app").error("%s raised.", name, exc_info=err)


# Arguments: `request`, and `block`, which names the rule and the client.
request_blocked = _Signal()
client_locked_out = _Signal()

# Redis has failed, or is back. Arguments: `down`, and `reason` while it is.
outage_changed = _Signal()

# Argument: `alert`, with its `kind` and `text`. Sent by one worker, from a background thread.
alert_raised = _Signal()

# A client has used one of the shares of a quota in `QUOTA_WARNINGS`. Arguments: `client` and
# `quota`. Sent once a period, by one worker, from a background thread.
quota_reached = _Signal()
