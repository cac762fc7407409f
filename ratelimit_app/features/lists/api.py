"""`api.allow`, `api.deny`, `api.unlist`, `api.override` and `api.set_tier`."""

from collections.abc import Iterable

from django.db import transaction
from django.db.models import Model

from ratelimit_app import models
from ratelimit_app.callers import subjects
from ratelimit_app.features.lists import listing, managing, overriding
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.managing import End, Who
from ratelimit_app.models.database import primary
from ratelimit_app.process.runtime import current


def allow(who: Who, *, ends: End | None = None, note: str = "", by: Model | None = None) -> None:
    """Put a client, an address or a network on the allow list, until `ends` or permanently.

    `by` is the user in whose name the admin's log records it.
    """
    _enlist(ListAction.ALLOW, who, ends, note, by)


def deny(who: Who, *, ends: End | None = None, note: str = "", by: Model | None = None) -> None:
    """Put a client, an address or a network on the deny list. A longer ban is not shortened."""
    _enlist(ListAction.DENY, who, ends, note, by)


def unlist(who: Who, *, by: Model | None = None) -> int:
    """Delete the allow and deny entries for exactly this target, and return their number."""
    return managing.unlist(managing.target_of(who), by)


def override(
    client: Model | str,
    *,
    ends: End,
    multiplier: float = 1,
    tier: str | None = None,
    rules: str | Iterable[str] = (),
    note: str = "",
    by: Model | None = None,
) -> None:
    """Multiply the limits of a client or an address, or treat it as another tier, until `ends`."""
    active = current()
    if not active.ready:
        active.get_ready()
    # A rule may have been saved a moment ago. But other threads must not get uncommitted rows.
    if not transaction.get_connection(primary()).in_atomic_block:
        active.refresh()
    address = subjects.of_address(client) if isinstance(client, str) else None
    granted = overriding.blank_for(address or managing.client_of(client))
    granted.multiplier = multiplier
    granted.tier = tier or ""
    granted.note = note or ""
    granted.rules = [rules] if isinstance(rules, str) else list(rules)
    granted.ends = managing.moment_of(ends)
    known = set(models.Rule.objects.using(primary()).values_list("name", flat=True))
    if missing := [name for name in granted.rules if name not in known]:
        raise ValueError(f"There is no rule {missing[0]!r}.")
    managing.override(granted, by)


def set_tier(client: Model, tier: str | None, *, by: Model | None = None) -> None:
    """Make the client a member of this tier, in place of any other. `None` takes it out."""
    managing.set_tier(managing.client_of(client), tier, by)


def _enlist(action: ListAction, who: Who, ends: End | None, note: str, by: Model | None) -> None:
    moment = None if ends is None else managing.moment_of(ends)
    managing.enlist(listing.entries_for(action, managing.target_of(who), note or "", moment), by)
