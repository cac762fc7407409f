"""Allow and deny entries, and overrides. Stored in the database, they survive a Redis flush."""

from typing import Any

from django.conf import settings
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.callers import tenants
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.models.markers import Marker, Watched
from ratelimit_app.models.names import renamed
from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.request.clients import MAX_CLIENT_ID, ClientId, scoped
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.text import MAX_SHOWN
from ratelimit_app.rules.values import MAX_NAME


class AccessEntry(Watched):
    """An entry of the allow and deny list: an address, network or client, which may expire."""

    marker = Marker.ACCESS

    action = models.CharField(
        _("action"),
        max_length=8,
        default=ListAction.DENY.value,
        choices=[(ListAction.DENY.value, _("Deny")), (ListAction.ALLOW.value, _("Allow"))],
    )
    network = models.CharField(_("address or network"), max_length=49, blank=True, db_index=True)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.CASCADE,
        verbose_name=_("user"),
        related_name="+",
        null=True,
        blank=True,
    )
    # Any client other than one of the site's own users: its id, and its name when it was listed.
    client = models.CharField(_("other client"), max_length=MAX_CLIENT_ID, blank=True, default="")
    who = models.CharField(max_length=MAX_SHOWN, blank=True, default="", editable=False)
    note = models.CharField(_("note"), max_length=200, blank=True)
    ends = models.DateTimeField(_("ends"), null=True, blank=True)
    list_name = ""  # Set on an unsaved entry that stands for a network of a named list.

    class Meta:
        ordering = ["-pk"]
        verbose_name = _("allow or deny entry")
        verbose_name_plural = _("allow and deny entries")

    def __str__(self) -> str:
        return f"{self.get_action_display()} {self.target}"

    def save(self, **kwargs: Any) -> None:
        if self.user and (tenant := tenants.owning(self.user.__class__)):
            # The foreign key would lead to the public schema's user of the same number.
            self.client = str(ClientId(USER, str(self.user.pk), tenant))
            self.who = scoped(tenant, self.user.get_username())[:MAX_SHOWN]
            self.user = None
        super().save(**kwargs)

    @property
    def target(self) -> str:
        return str(self.user or self.who or self.client or self.network)

    @property
    def listed_as(self) -> str | None:
        """Its client's name in `Caller.listed_as`. None if the entry is for a network."""
        return self.client or (None if self.user_id is None else str(self.user_id))


class Override(Watched):
    """A temporary change to one client's limits: a multiplier or another tier."""

    marker = Marker.OVERRIDES

    who = models.CharField(_("who"), max_length=MAX_SHOWN, editable=False)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", null=True, editable=False
    )
    client = models.CharField(max_length=MAX_CLIENT_ID, blank=True, default="", editable=False)
    # The client's ids as they appear in counter keys, so that a key's raw value is not stored.
    clients = models.JSONField(editable=False)
    multiplier = models.FloatField(
        _("multiply limits by"),
        default=1,
        help_text=_("From 0.01 to 10,000."),
        validators=[MinValueValidator(0.01), MaxValueValidator(10_000)],
    )
    tier = models.CharField(_("treat as tier"), max_length=MAX_NAME, blank=True)
    rules = models.JSONField(_("on rules"), default=list, blank=True)
    note = models.CharField(_("note"), max_length=200, blank=True)
    ends = models.DateTimeField(_("until"))

    class Meta:
        ordering = ["-pk"]
        required_db_features = NEEDS_JSON
        verbose_name = _("override")
        verbose_name_plural = _("overrides")

    def __str__(self) -> str:
        effects = [self.tier, f"×{self.multiplier:g}" if self.multiplier != 1 else ""]
        return f"{self.who}: {' '.join(filter(None, effects))}"


@receiver(renamed, sender=Tier)
def _follow_tier(row: Tier, using: str, **kwargs: Any) -> None:
    Override.objects.using(using).filter(tier=row.last_name).update(tier=row.name)


@receiver(renamed, sender=Rule)
def _follow_rule(row: Rule, using: str, **kwargs: Any) -> None:
    # Overrides refer to rules by name. With a relation, deleting an override's last rule would
    # leave an empty list, which means "all rules".
    for override in Override.objects.using(using).all():
        override.rules = [row.name if name == row.last_name else name for name in override.rules]
        override.save()
