"""Which tier a client is in, remembered only for the clients that call."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.db import models as django_models

from ratelimit_app import models
from ratelimit_app.callers import tenants
from ratelimit_app.models.database import primary
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import AUTHENTICATED, Tier
from ratelimit_app.stores.cache import Cache

CACHE_SECONDS = 55  # Bulk writes and raw SQL send no signal.
_MAX_REMEMBERED = 100_000
_BATCH = 500

Membership = tuple[ClientId, str, str | None]  # With the tier, and any group that gives it.


def groups_field() -> "django_models.ManyToManyField[Any, Any] | None":
    """The user model's `groups` field. A custom model need not have one."""
    fields = get_user_model()._meta.many_to_many
    return next((f for f in fields if f.name == "groups" and f.related_model is Group), None)


def is_site_user(client: ClientId) -> bool:
    """Whether our foreign keys and many-to-many fields can refer to this client."""
    return client.kind == USER and not client.tenant


def memberships(clients: Collection[ClientId]) -> list[Membership]:
    by_tenant: defaultdict[str, list[str]] = defaultdict(list)
    for client in clients:
        if client.kind == USER:
            by_tenant[client.tenant].append(client.id)
    rows = _of_site_users(by_tenant.pop("")) if "" in by_tenant else []
    for tenant, users in by_tenant.items():
        rows += _by_tenants_groups(tenant, users)
    if others := [str(client) for client in clients if not is_site_user(client)]:
        members = models.Member.objects.using(primary()).filter(client__in=others).order_by()
        rows += [
            (ClientId.parse(c), t, None) for c, t in members.values_list("client", "tier__name")
        ]
    return rows


def _of_site_users(users: list[Any]) -> list[Membership]:
    tiers = models.Tier.objects.using(primary()).order_by()
    rows: list[tuple[Any, str, str | None]] = [
        (pk, name, None) for pk, name in tiers.filter(users__in=users).values_list("users", "name")
    ]
    if field := groups_field():
        member = f"groups__{field.related_query_name()}"
        rows += tiers.filter(**{f"{member}__in": users}).values_list(member, "name", "groups__name")
    return [(ClientId(USER, str(pk)), tier, group) for pk, tier, group in rows]


def _by_tenants_groups(tenant: str, users: list[str]) -> list[Membership]:
    """The tiers that a tenant's groups give. Groups match by name, as their numbers differ."""
    if not groups_field():
        return []
    with tenants.entered(tenant, primary()):
        own = get_user_model()._base_manager.using(primary()).filter(pk__in=users)
        groups = list(own.filter(groups__isnull=False).values_list("pk", "groups__name"))
    with tenants.entered("", primary()):
        tiers = models.Tier.objects.using(primary()).filter(groups__name__in={g for _, g in groups})
        given = list(tiers.values_list("name", "groups__name"))
    return [
        (ClientId(USER, str(pk), tenant), tier, group)
        for pk, group in groups
        for tier, its_group in given
        if its_group == group
    ]


def best_tiers(clients: Collection[ClientId], tiers: Mapping[str, Tier]) -> dict[ClientId, str]:
    """Each client's highest tier; between equal ranks, the first by name."""
    known = [(client, tiers[name]) for client, name, _ in memberships(clients) if name in tiers]
    ranked = sorted(known, key=lambda row: (-row[1].rank, row[1].name), reverse=True)
    return dict.fromkeys(clients, AUTHENTICATED) | {client: tier.name for client, tier in ranked}


class Members:
    """A cache of the tiers of the clients that have called this process."""

    def __init__(self) -> None:
        self._tiers: Cache[ClientId, tuple[str, float]] = Cache(_MAX_REMEMBERED)  # With its time.
        self._expired_at = 0.0

    def remembered(self, client: ClientId) -> str | None:
        """The client's tier, or None if it is time to look it up."""
        tier, at = self._tiers.get(client) or (None, 0)
        return tier if at > self._expired_at and 0 <= time.time() - at < CACHE_SECONDS else None

    def last_known(self, client: ClientId) -> str | None:
        return self._tiers.get(client, (None,))[0]

    def look_up(
        self, clients: Sequence[ClientId], tiers: Mapping[str, Tier]
    ) -> dict[ClientId, str]:
        found: dict[ClientId, str] = {}
        at = time.time()
        for start in range(0, len(clients), _BATCH):
            found |= best_tiers(clients[start : start + _BATCH], tiers)
        self._tiers.update((client, (tier, at)) for client, tier in found.items())
        return found

    def expire(self) -> None:
        """Have each tier looked up again at its next use. The old one holds until that succeeds."""
        self._expired_at = time.time()

    def forget(self) -> None:
        self._tiers.clear()
