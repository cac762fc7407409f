"""Loading a named list, for the command and the admin."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import IO

from django.db import transaction
from django.db.models import Sum
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists.networks import own_networks
from ratelimit_app.features.lists.parsing import MAX_NETWORKS, is_json
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime

MAX_LISTED = MAX_NETWORKS  # In all lists together.
MAX_MEGABYTES = 64
MOST_TYPED = 20  # More networks than this are taken for a downloaded list.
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
        row.added = len(new.keys() - old)
        row.removed = len(old - new.keys())
        row.networks = "\n".join(new)
        row.size = len(new)
        row.loaded_at = timezone.now()
        row.action = action
        row.tier = tier
        row.ends = ends
        row.save(using=primary())
    return row


def stored(name: str) -> AddressList:
    """The list of this name, or an empty one that is not saved."""
    return AddressList.objects.using(primary()).filter(name=name).first() or AddressList(name=name)


def text_of(file: IO[bytes]) -> str:
    data = file.read(MAX_MEGABYTES * 2**20 + 1)
    if len(data) > MAX_MEGABYTES * 2**20:
        raise ValueError(_("The file is over %d MB.") % MAX_MEGABYTES)
    if b"\0" in data:
        raise ValueError(_("The file is not plain text. Save it as UTF-8."))
    return data.decode("utf-8-sig", "replace")


def check_whole(text: str, networks: list[str], old: AddressList) -> None:
    """Raise ValueError if the file looks cut off.

    A file of lines has no mark for its end, so it is compared with the stored list.
    """
    if is_json(text) and not re.search(r"\}\s*\{", text):
        return  # It is one document, and the parser has seen its end.
    stops_in_a_line = not text.endswith(("\n", "\r", "}"))
    has_shrunk = old.size > max(len(networks), MOST_TYPED)
    has_half_a_prefix = re.search(r"/[1-3]$", text[-2:])  # `/24` has become `/2`.
    if stops_in_a_line and (has_shrunk or has_half_a_prefix):
        raise ValueError(_("The file looks cut off: it stops in the middle of a line."))
    is_its_beginning = old.networks.startswith("\n".join(networks) + "\n")
    if is_its_beginning and old.size - len(networks) > MOST_TYPED:
        raise ValueError(_("The file looks cut off: it is only the beginning of the stored list."))


def check_total(row: AddressList, size: int) -> None:
    """Raise ValueError if this size makes the lists too large. They may be so from an upgrade."""
    others = AddressList.objects.using(primary()).exclude(pk=row.pk)
    total = size + others.aggregate(total=Sum("size", default=0))["total"]
    if total > MAX_LISTED and size > row.size:
        message = _("The lists would hold %(total)s networks. The most is %(most)s.")
        raise ValueError(message % {"total": f"{total:,}", "most": f"{MAX_LISTED:,}"})


def without_own(
    networks: list[str], action: str, request: HttpRequest | None = None
) -> tuple[list[str], str]:
    """The networks to load, and a sentence about those that a deny list leaves out.

    Lists for firewalls have the private ranges, where the site's own proxies are.
    """
    proxies = runtime.current().config.proxies
    peer = request.META.get("REMOTE_ADDR", "") if request else ""
    nearest = origin_of(peer).address if proxies.trusts(peer) else None
    trusted = [*proxies.listed, str(nearest)] if nearest else proxies.listed
    own = dict.fromkeys(own_networks(networks, trusted) if action == "deny" else ())
    if len(own) in (0, len(networks)):  # A list of nothing else must be meant as it is.
        return networks, ""
    message = _(
        "Left out, because they hold private addresses or this site’s proxies: %s. "
        "To deny one all the same, add it alone."
    )
    named = ", ".join(list(own)[:_NAMED]) + (", …" if len(own) > _NAMED else "")
    return [network for network in networks if network not in own], message % named


def warning_about_end(row: AddressList, old_end: datetime | None) -> str:
    """A sentence if a save has made a temporary list permanent, or has left it ended."""
    if old_end and not row.ends:
        return _("This list was temporary, and is now permanent.")
    if row.ends and row.ends <= timezone.now():
        return _("This list has ended, so it is not in force. Give it a new duration.")
    return ""


def last_load(row: AddressList) -> str:
    """A sentence with the list's size, and what its last load changed."""
    figures = {name: f"{getattr(row, name):,}" for name in ("size", "added", "removed")}
    return _("%(size)s listed: %(added)s added, %(removed)s removed.") % figures
