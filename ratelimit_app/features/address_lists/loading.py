"""Loading a named list."""

from collections.abc import Iterable
from datetime import datetime

from django.db import transaction
from django.db.models import Sum
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker

MAX_LISTED = 500_000  # In all lists together.


def load(
    name: str, networks: Iterable[str], action: str, tier: str = "", ends: datetime | None = None
) -> AddressList:
    """Make or replace the list of this name. Raises ValueError, and then changes nothing."""
    new, lists = dict.fromkeys(networks), AddressList.objects.using(primary())
    with transaction.atomic(primary()):
        Marker.revise(Marker.ADDRESS_LISTS)  # Its row lock makes a second load wait for the first.
        row = lists.filter(name=name).first() or AddressList(name=name)
        total = len(new) + lists.exclude(pk=row.pk).aggregate(size=Sum("size", default=0))["size"]
        if total > MAX_LISTED:
            message = _("The lists would hold %(total)s networks. The most is %(most)s.")
            raise ValueError(message % {"total": f"{total:,}", "most": f"{MAX_LISTED:,}"})
        old = set(row.networks.split())
        row.added, row.removed = len(new.keys() - old), len(old - new.keys())
        row.networks, row.size, row.loaded_at = "\n".join(new), len(new), timezone.now()
        row.action, row.tier, row.ends = action, tier, ends
        row.save(using=primary())
    return row
