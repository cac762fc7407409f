"""How processes tell each other that something has changed."""

import secrets
from typing import Any, ClassVar, TypeVar

from django.db import models, router, transaction
from django.dispatch import Signal

M = TypeVar("M", bound=models.Model)
revised = Signal()  # Arguments: the marker's `name`, and `using`. It may not be committed yet.


class Marker(models.Model):
    """A small named value that every process can see."""

    RULES = "rules"
    ACCESS = "access"
    ADDRESS_LISTS = "address-lists"
    OVERRIDES = "overrides"
    ALERTS = "alerts"
    EVICTIONS = "evictions"
    MEMBERS = "members"
    CREDENTIALS = "credentials"
    OF_CALLERS = (MEMBERS, CREDENTIALS)  # These say that a process's caches are out of date.
    SITE = "site"
    ROLL_UP = "roll-up"
    TEST = "test"

    name = models.CharField(max_length=32, primary_key=True)
    value = models.CharField(max_length=64)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name

    @classmethod
    def put(cls, name: str, value: str, using: str | None = None) -> None:
        markers = cls.objects.db_manager(using or router.db_for_write(cls))
        if not markers.filter(name=name).update(value=value):
            markers.update_or_create(name=name, defaults={"value": value})

    @classmethod
    def revise(cls, name: str, using: str | None = None) -> None:
        # Random, not counted up: a rolled-back or restored number would come round again.
        cls.put(name, secrets.token_hex(8), using)
        revised.send(cls, name=name, using=using or router.db_for_write(cls))


class LedgerWriter(models.Model):
    """The number of a process's last saved batch, so that a batch that is retried counts once."""

    name = models.CharField(max_length=32, primary_key=True)
    batch = models.BigIntegerField()
    at = models.FloatField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class WatchedQuerySet(models.QuerySet[M]):
    """A queryset whose bulk writes change the marker, in the same transaction."""

    def update(self, **kwargs: Any) -> int:
        return self._watched(super().update, **kwargs)  # type: ignore[no-any-return]

    def bulk_create(self, *args: Any, **kwargs: Any) -> list[M]:
        return self._watched(super().bulk_create, *args, **kwargs)  # type: ignore[no-any-return]

    def delete(self) -> tuple[int, dict[str, int]]:
        return self._watched(super().delete)  # type: ignore[no-any-return]

    def _watched(self, write: Any, /, *args: Any, **kwargs: Any) -> Any:
        using = self.select_for_update().db  # The database that this queryset would write to.
        with transaction.atomic(using):
            Marker.revise(self.model.marker, using)  # type: ignore[attr-defined]
            return write(*args, **kwargs)


class Watched(models.Model):
    """A model whose every change reaches the workers."""

    marker: ClassVar[str] = Marker.RULES

    objects = WatchedQuerySet.as_manager()

    class Meta:
        abstract = True

    def delete(self, using: Any = None, keep_parents: bool = False) -> tuple[int, dict[str, int]]:
        # Not `post_delete`, whose mere presence makes Django delete rows one at a time.
        using = using or router.db_for_write(type(self))
        with transaction.atomic(using):
            Marker.revise(self.marker, using)
            return super().delete(using, keep_parents)
