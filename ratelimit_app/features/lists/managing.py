"""Lists a client, overrides its limits or changes its tier, for the admin, `api` and commands.

Each act is logged when its transaction commits. With a user `by`, it is in the admin's log too.
"""

import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any

from django import forms
from django.apps import apps
from django.conf import settings
from django.db import transaction
from django.db.models import Model
from django.utils import timezone
from django.utils.translation import gettext as _

from ratelimit_app import models
from ratelimit_app.callers import membership, subjects
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.lists import listing, overriding
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.lists.parsing import NoNetworks
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime
from ratelimit_app.rules.text import printable

logger = logging.getLogger("ratelimit_app.clients")

Who = Model | str | IPv4Address | IPv6Address | IPv4Network | IPv6Network
End = datetime | timedelta
Target = Subject | Sequence[str]  # A known client, or networks.


def client_of(row: Any) -> Subject:
    if not isinstance(row, Model) or runtime.current().kinds.id_of(row) is None:
        raise ValueError(f"This {row.__class__.__name__} is no saved user or other client.")
    return subjects.of_row(row, runtime.current())


def target_of(who: Who) -> Target:
    if isinstance(who, Model):
        return client_of(who)
    try:
        return listing.networks_in(str(who))
    except NoNetworks:
        message = f"{who!r} is not an address or a network. For a client, pass its object."
        raise ValueError(message) from None


def moment_of(ends: End) -> datetime:
    """The end as the database stores it. Raises ValueError unless it is still to come."""
    if isinstance(ends, timedelta):
        ends = timezone.now() + ends
    if not isinstance(ends, datetime):
        raise ValueError(f"`ends` is a datetime or a timedelta, not {ends!r}.")
    if timezone.is_aware(ends) != settings.USE_TZ:
        ends = timezone.make_aware(ends) if settings.USE_TZ else timezone.make_naive(ends)
    if ends <= timezone.now():
        raise ValueError(f"The end, {ends:%Y-%m-%d %H:%M:%S%z}, has passed.")
    return ends


def enlist(entries: Sequence[AccessEntry], by: Any = None) -> None:
    _check_note(entries[0].note)
    with transaction.atomic(primary()):
        listing.put(entries)
        for entry in entries:
            log(entry.target, f"{entry}{_terms(entry)}", by, entry)


def unlist(target: Target, by: Any = None) -> int:
    """Delete the entries for exactly this target. Returns how many there were."""
    count = 0
    with transaction.atomic(primary()):
        for probe in listing.entries_for("", target):
            deleted = listing.for_same_target(probe).delete()[0]
            if deleted:
                log(probe.target, _("Taken off the allow and deny list."), by)
            count += deleted
    return count


def override(new: Override, by: Any = None) -> bool:
    """Save an override. Returns False if the same has just been saved, as by a double click."""
    _check_note(new.note)
    if problems := overriding.problems_of(new, runtime.current().rulebook):
        raise ValueError(" ".join(message for _field, message in problems))
    with transaction.atomic(primary()):
        Marker.revise(Marker.OVERRIDES)  # Its row lock makes the second click wait for the first.
        if overriding.is_repeat(new):
            return False
        new.save()
        log(new.who, f"{new}{_terms(new)}", by, new)
    return True


def set_tier(subject: Subject, name: str | None, by: Any = None) -> None:
    tiers = {tier.name: tier for tier in models.Tier.objects.using(primary())}
    if name is not None and name not in tiers:
        raise ValueError(overriding.no_tier(name, tiers))
    with transaction.atomic(primary()):
        membership.assign(subject, tiers[name] if name else None)
        log(subject.label, _("Member of: %s") % (name or _("(none)")), by)
    runtime.current().members.forget()


def log(who: str, message: str, by: Any, added: Model | None = None) -> None:
    actor = by.get_username() if by else "code"
    line = printable(f"{who}: {message} (by {actor})")
    transaction.on_commit(lambda: logger.info("%s", line), primary())
    if by and apps.is_installed("django.contrib.admin"):
        from django.contrib.admin.models import ADDITION, CHANGE, LogEntry
        from django.contrib.contenttypes.models import ContentType

        LogEntry.objects.create(
            user_id=by.pk,
            content_type=ContentType.objects.get_for_model(added or models.Dashboard, False),
            object_id=str(added.pk) if added else None,
            object_repr=str(added or who)[:200],
            action_flag=ADDITION if added else CHANGE,
            change_message=message,
        )


def _terms(row: AccessEntry | Override) -> str:
    until = f", until {row.ends.isoformat(' ', 'seconds')}" if row.ends else ""
    return f"{until}: {row.note}" if row.note else until


def _check_note(note: str) -> None:
    try:
        forms.CharField(max_length=200, required=False, strip=False).clean(note)
    except forms.ValidationError as error:
        label = _("Note")
        raise ValueError(f"{label}: {error.messages[0]}") from None
