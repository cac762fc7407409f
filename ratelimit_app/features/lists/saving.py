"""The lists in the database: reading them for the rulebook, and deleting what has expired."""

from datetime import timedelta
from typing import Any

from django.utils import timezone

from ratelimit_app.features.lists import superusers
from ratelimit_app.features.lists.entries import is_valid
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.lists.overriding import unexpired
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.models.database import delete_old, primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process.feature import SiteFeature


def _stored_entries() -> list[Any]:
    rows = AccessEntry.objects.using(primary()).order_by("pk")
    fields = ("action", "network", "user", "client", "ends")
    entries = []
    for action, network, user, client, ends in rows.values_list(*fields):
        listed_as = client or (None if user is None else str(user))
        entries.append((action, network, listed_as, ends.timestamp() if ends else None))
    return [entry for entry in entries if is_valid(*entry)]  # Code or SQL can store anything.


def _stored_overrides() -> list[Any]:
    rows = unexpired().order_by("pk")
    return [
        {
            "clients": [*row.clients, row.client] if row.client else row.clients,
            "ends": row.ends.timestamp(),
            "multiplier": row.multiplier,
            "tier": row.tier,
            "rules": row.rules,
            "for_user": row.user_id is not None or bool(row.client),
        }
        for row in rows
    ]


class SavedLists(SiteFeature, Lists):
    """The lists in a Django process."""

    stored_lists = {Marker.ACCESS: _stored_entries, Marker.OVERRIDES: _stored_overrides}

    def tidy(self) -> None:
        # The rows hold names and addresses, which must not be kept longer than the history.
        long_ago = timezone.now() - timedelta(days=self.process.config.history_days)
        for model in (AccessEntry, Override):
            delete_old(model.objects.filter(ends__lt=long_ago))
            self.process.kinds.forget_deleted(model)
        superusers.drop_expired()
