"""The addresses from which superusers have signed in, which other staff may not deny."""

import time
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.contrib.auth.signals import user_logged_in
from django.db import Error, transaction
from django.db.models import QuerySet
from django.db.models.signals import post_delete
from django.dispatch import receiver

from ratelimit_app.callers import identity, tenants
from ratelimit_app.models.database import delete_old, primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime
from ratelimit_app.rules.text import digest

_PREFIX = "superuser:"


def addresses() -> list[str]:
    """The addresses at which a superuser's session may still be valid."""
    notes = (value.split() for value in _markers().values_list("value", flat=True))
    return [address for until, address in notes if int(until) > time.time()]


def drop_expired() -> None:
    expired = [each.pk for each in _markers() if int(each.value.split()[0]) <= time.time()]
    if expired:
        delete_old(_markers().filter(pk__in=expired))


def _markers() -> QuerySet[Marker]:
    return Marker.objects.using(primary()).filter(name__startswith=_PREFIX)


@receiver(user_logged_in)
def _note_address(user: Any, request: Any = None, **kwargs: Any) -> None:
    if request is None or not getattr(user, "is_superuser", False) or tenants.current():
        return
    if address := identity.unidentified(request, runtime.current()).origin.address:
        value = f"{int(time.time()) + settings.SESSION_COOKIE_AGE} {address}"
        with suppress(Error), transaction.atomic(primary()):  # The login must not fail.
            Marker.put(_prefix_of(user) + digest(str(address), size=6), value, primary())


@receiver(post_delete, sender=settings.AUTH_USER_MODEL)
def _forget_addresses(instance: Any, **kwargs: Any) -> None:
    # A deferred field can no longer be read, since the row has gone.
    if vars(instance).get("is_superuser", True) and not tenants.current():
        with suppress(Error), transaction.atomic(primary()):  # Our tables may not exist yet.
            _markers().filter(name__startswith=_prefix_of(instance)).delete()


def _prefix_of(user: Any) -> str:
    return _PREFIX + digest(str(user.pk), size=6)
