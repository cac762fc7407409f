"""Rules and tiers can be renamed without losing their counters or their history."""

import secrets
from typing import Any

from django.db import models, router, transaction
from django.dispatch import Signal
from django.utils.translation import gettext_lazy as _

from ratelimit_app.models.markers import Watched
from ratelimit_app.rules.values import MAX_NAME

# Features that refer to rules and tiers by name follow these. The sender is the row's model.
# Arguments: `row`, whose `last_name` is the name before, and `using`.
renamed = Signal()


class Renamable(Watched):
    """A row that counters, history and other rows refer to by its name."""

    name = models.SlugField(_("name"), max_length=MAX_NAME, unique=True)
    # What stands for the row in its counters' names, if that is not `name`.
    counted_as = models.CharField(max_length=MAX_NAME, blank=True, default="", editable=False)
    # Until workers have heard of a rename, they save history under this name.
    last_name = models.CharField(max_length=MAX_NAME, blank=True, default="", editable=False)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    def save(self, **kwargs: Any) -> None:
        using = kwargs.get("using") or router.db_for_write(type(self))
        rows = type(self)._default_manager.using(using)
        with transaction.atomic(using):
            stored = rows.filter(pk=self.pk).first() if self.pk else None
            if stored is None:
                # A renamed row may still be counting under this name.
                is_taken = rows.filter(counted_as=self.name).exists()
                unique = f"{self.name[: MAX_NAME - 9]}~{secrets.token_hex(4)}"
                self.counted_as = unique if is_taken else ""
                self.last_name = ""
            else:
                self.counted_as = stored.counted_as
                self.last_name = stored.last_name
            super().save(**kwargs)

            saves_name = "name" in (kwargs.get("update_fields") or ["name"])
            is_renamed = stored and saves_name and stored.name != self.name
            if stored is None or is_renamed:
                rows.filter(last_name=self.name).update(last_name="")
            if stored and is_renamed:
                self.counted_as = stored.counted_as or stored.name
                self.last_name = stored.name
                rows.filter(pk=self.pk).update(counted_as=self.counted_as, last_name=self.last_name)
                renamed.send(type(self), row=self, using=using)
