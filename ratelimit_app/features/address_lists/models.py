"""Named lists of addresses."""

from collections.abc import Iterable
from typing import Any

from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.models.markers import Marker, Watched
from ratelimit_app.models.names import renamed
from ratelimit_app.models.rules import Tier
from ratelimit_app.rules.values import MAX_NAME

MAX_LIST_NAME = 200


class AddressList(Watched):
    """Networks that are allowed, denied or given a tier together. `loading.load` writes it."""

    marker = Marker.ADDRESS_LISTS

    name = models.CharField(_("name"), max_length=MAX_LIST_NAME, unique=True)
    action = models.CharField(
        _("action"),
        max_length=8,
        default="deny",
        choices=[("deny", _("Deny")), ("allow", _("Allow")), ("tier", _("Give a tier"))],
    )
    tier = models.CharField(_("tier"), max_length=MAX_NAME, blank=True)
    ends = models.DateTimeField(_("ends"), null=True, blank=True)
    networks = models.TextField(editable=False)  # One on each line, as `read_networks` spells them.
    size = models.PositiveIntegerField(_("size"), default=0, editable=False)
    loaded_at = models.DateTimeField(_("loaded"), editable=False)
    # How many networks the last load added and removed.
    added = models.PositiveIntegerField(default=0, editable=False)
    removed = models.PositiveIntegerField(default=0, editable=False)

    class Meta:
        ordering = ["name"]
        verbose_name = _("address list")
        verbose_name_plural = _("address lists")

    def __str__(self) -> str:
        return self.name

    def among(self, networks: Iterable[str]) -> list[str]:
        """The given networks that are on this list."""
        lines = f"\n{self.networks}\n"
        return [network for network in networks if f"\n{network}\n" in lines]


@receiver(renamed, sender=Tier)
def _follow_tier(row: Tier, using: str, **kwargs: Any) -> None:
    lists = AddressList.objects.using(using).filter(tier=row.last_name)
    if lists.exists():  # Any update makes every process read the lists again.
        lists.update(tier=row.name)
