"""Loading a named list, for the command and the admin."""

from collections.abc import Iterable
from datetime import datetime

from django.db import transaction
from django.db.models import Sum
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists.networks import MAX_ENTRIES, own_networks
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime

MAX_LISTED = MAX_ENTRIES  # In all lists together.
_NAMED = 20


def load(
    name: str, networks: Iterable[str], action: str, tier: str = "", ends: datetime | None = None
) -> AddressList:
    """Make or replace the list of this name. Raises ValueError, and then changes nothing."""
    new = dict.fromkeys(networks)
    with transaction.atomic(primary()):
        Marker.revise(Marker.ADDRESS_LISTS)  # Its row lock makes a second load wait for the first.
        row = stored(name)
        check_total(row, len(new))
        old = set(row.networks.split())
        row.added, row.removed = len(new.keys() - old), len(old - new.keys())
        row.networks, row.size, row.loaded_at = "\n".join(new), len(new), timezone.now()
        row.action, row.tier, row.ends = action, tier, ends
        row.save(using=primary())
    return row


def stored(name: str) -> AddressList:
    """The list of this name, or an empty one that is not saved."""
    return AddressList.objects.using(primary()).filter(name=name).first() or AddressList(name=name)


def check_total(row: AddressList, size: int) -> None:
    """Raises ValueError if the list cannot grow to this size. An upgrade may have left more."""
    others = AddressList.objects.using(primary()).exclude(pk=row.pk)
    total = size + others.aggregate(total=Sum("size", default=0))["total"]
    if total > MAX_LISTED and size > row.size:
        message = _("The lists would hold %(total)s networks. The most is %(most)s.")
        raise ValueError(message % {"total": f"{total:,}", "most": f"{MAX_LISTED:,}"})


def without_own(networks: list[str], action: str, peer: str = "") -> tuple[list[str], str]:
    """The networks to load, and a sentence about those that a deny list leaves out.

    Lists for firewalls have the private ranges, where the site's own proxies are.
    """
    proxies = runtime.current().config.proxies
    nearest = origin_of(peer).address if proxies.trusts(peer) else None
    trusted = [*proxies.listed, str(nearest)] if nearest else proxies.listed
    own = dict.fromkeys(own_networks(networks, trusted) if action == "deny" else ())
    if len(own) in (0, len(networks)):  # A list of only such is meant.
        return networks, ""
    message = _(
        "Left out, because they hold private addresses or this site’s proxies: %s. "
        "To deny one all the same, add it alone."
    )
    named = ", ".join(list(own)[:_NAMED]) + (", …" if len(own) > _NAMED else "")
    return [network for network in networks if network not in own], message % named


def last_load(row: AddressList) -> str:
    figures = {name: f"{getattr(row, name):,}" for name in ("size", "added", "removed")}
    return _("%(size)s listed: %(added)s added, %(removed)s removed.") % figures
