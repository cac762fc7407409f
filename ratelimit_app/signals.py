"""Signals for a site's own monitoring. A receiver that raises is logged, and breaks nothing."""

from django.dispatch import Signal

# Redis has failed, or is back. Arguments: `down`, and `reason` while it is.
outage_changed = Signal()
