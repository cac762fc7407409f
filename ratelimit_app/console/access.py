"""Changing the allow and deny list."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db import transaction

from ratelimit_app.console.subjects import Subject
from ratelimit_app.core.access import Verdict
from ratelimit_app.core.callers import MAX_SHOWN, Caller
from ratelimit_app.models import AccessEntry
from ratelimit_app.models.database import primary
from ratelimit_app.runtime.snapshot import stored_access

_BATCH = 500


def entries_for(
    action: str, networks: Sequence[str], client: Subject | None, note: str, ends: datetime | None
) -> list[AccessEntry]:
    targets: list[dict[str, Any]] = [{"network": network} for network in networks]
    if client and client.user:
        targets = [{"user": client.user}]
    elif client and client.id:
        targets = [{"client": client.other_client, "who": client.label[:MAX_SHOWN]}]
    return [AccessEntry(action=action, note=note, ends=ends, **target) for target in targets]


def put(entries: Sequence[AccessEntry]) -> None:
    """Save entries. Each replaces any existing entry for the same address or client."""
    stored = AccessEntry.objects.using(primary())
    with transaction.atomic(primary()):
        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            stored.filter(network__in=[entry.network for entry in batch if entry.network]).delete()
            stored.filter(user__in=[entry.user_id for entry in batch if entry.user_id]).delete()
            stored.filter(client__in=[entry.client for entry in batch if entry.client]).delete()
        stored.bulk_create(entries[1:], _BATCH)
        entries[0].save()  # `bulk_create` does not set the primary key on every database.


def would_shut_out(
    caller: Caller, adding: Sequence[AccessEntry], removing: Sequence[AccessEntry] = ()
) -> bool:
    """Whether the list would deny this person after the change."""
    stored = AccessEntry.objects.using(primary()).exclude(pk__in=[entry.pk for entry in removing])
    replaced = {entry.network for entry in adding if entry.network}
    access = stored_access(stored, skip=replaced)
    for entry in adding:
        ends = entry.ends.timestamp() if entry.ends else None
        client = entry.client or (str(entry.user_id) if entry.user else None)
        access.add(entry.action, entry.network, client, ends)
    now = time.time()
    return Verdict.DENY in (
        access.of_address(caller.origin.address, now),
        access.of_clients(caller.listed_as(), now),
    )
