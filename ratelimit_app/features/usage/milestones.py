"""Tells the site when a client has passed a share of a quota."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ratelimit_app import signals
from ratelimit_app.callers import tenants
from ratelimit_app.callers.kinds import ClientKinds
from ratelimit_app.features.usage.ledger import PassedShare
from ratelimit_app.features.usage.models import BATCH, Milestone
from ratelimit_app.models.database import as_the_sites, primary, writing
from ratelimit_app.request.clients import ClientId

_AT_A_TIME = 100


class ReachedQuota(NamedTuple):
    """The `quota` argument of the signal `quota_reached`."""

    owner: str  # The client's id.
    rule: str
    unit: str
    share: float  # One of `QUOTA_WARNINGS`.
    limit: int
    renews_at: datetime | None  # None unless the quota is a fixed window.


def save(items: Iterable[Any]) -> None:
    passed = sorted((PassedShare(*item) for item in items), key=lambda each: each.key)
    rows = [Milestone(each.key, each._asdict(), expires_at=each.expires_at) for each in passed]
    Milestone.objects.using(primary()).bulk_create(rows, BATCH, ignore_conflicts=True)


def announce(kinds: ClientKinds) -> bool:
    """Send the signals that no worker has sent yet. Returns whether more are waiting."""
    waiting = Milestone.objects.using(primary()).filter(is_announced=False)
    rows = list(waiting.order_by("key")[:_AT_A_TIME])
    for row in rows:
        details = {name: row.details[name] for name in ReachedQuota._fields}
        renews_at = details["renews_at"] and datetime.fromtimestamp(details["renews_at"], UTC)
        quota = ReachedQuota(**details)._replace(renews_at=renews_at)
        client_id = ClientId.parse(quota.owner)
        if client := kinds.fetch_all([client_id]).get(client_id):
            as_the_sites(client)
        with writing():
            is_ours = waiting.filter(key=row.key).update(is_announced=True)
        if is_ours:
            with tenants.entered(client_id.tenant):
                signals.quota_reached.send_robust(None, client=client, quota=quota)
    return len(rows) == _AT_A_TIME
