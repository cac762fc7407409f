"""The addresses from which superusers have signed in, which other staff may not deny."""

import time
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.contrib.auth.signals import user_logged_in
from django.db import Error, transaction
from django.dispatch import receiver

from ratelimit_app.callers import identity, tenants
from ratelimit_app.models.database import primary
from ratelimit_app.models.markers import Marker
from ratelimit_app.process import runtime
from ratelimit_app.rules.text import digest

_PREFIX = "superuser:"


def addresses() -> list[str]:
    """Those whose sessions may still last. The others are deleted."""
    found = []
    for marker in Marker.objects.using(primary()).filter(name__startswith=_PREFIX):
        until, address = marker.value.split()
        if int(until) > time.time():
            found.append(address)
        else:
            marker.delete()
    return found


@receiver(user_logged_in)
def _note_address(user: Any, request: Any = None, **kwargs: Any) -> None:
    if request is None or not getattr(user, "is_superuser", False) or tenants.current():
        return
    if address := identity.unidentified(request, runtime.current()).origin.address:
        value = f"{int(time.time()) + settings.SESSION_COOKIE_AGE} {address}"
        with suppress(Error), transaction.atomic(primary()):  # The login must not fail.
            Marker.put(_PREFIX + digest(str(address)), value, primary())
