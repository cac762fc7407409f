"""Tiers, rules and limit rows as they are stored. `rules.validation` says what they may hold."""

from typing import Any

from django.conf import settings
from django.db import models, router
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from ratelimit_app.models.markers import Marker, Watched
from ratelimit_app.models.names import Renamable, renamed
from ratelimit_app.models.requirements import NEEDS_JSON
from ratelimit_app.request.clients import MAX_CLIENT_ID
from ratelimit_app.rules.limits import Algorithm
from ratelimit_app.rules.rule import REQUESTS, Mode, OnOutage
from ratelimit_app.rules.text import MAX_SHOWN
from ratelimit_app.rules.values import MAX_NAME, MAX_UNIT


class Tier(Renamable):
    """A named class of clients, such as a plan, that rules can give their own limits."""

    rank = models.IntegerField(_("rank"), default=0)
    groups = models.ManyToManyField(
        "auth.Group", verbose_name=_("groups"), related_name="ratelimit_tiers", blank=True
    )
    users = models.ManyToManyField(
        settings.AUTH_USER_MODEL,
        verbose_name=_("users"),
        related_name="ratelimit_tiers",
        blank=True,
    )

    class Meta:
        ordering = ["-rank", "name"]
        verbose_name = _("tier")
        verbose_name_plural = _("tiers")

    def as_data(self) -> dict[str, Any]:
        groups = sorted(group.name for group in self.groups.all())
        data = {"name": self.name, "groups": groups, "rank": self.rank}
        return {name: value for name, value in data.items() if value}


class Member(Watched):
    """A client in a tier, where that client is not one of the site's own users."""

    marker = Marker.MEMBERS

    tier = models.ForeignKey(Tier, models.CASCADE, related_name="members")
    client = models.CharField(_("client"), max_length=MAX_CLIENT_ID, db_index=True)
    who = models.CharField(max_length=MAX_SHOWN, blank=True, editable=False)

    class Meta:
        ordering = ["who"]
        constraints = [models.UniqueConstraint(fields=["tier", "client"], name="ratelimit_member")]
        verbose_name = _("other member")
        verbose_name_plural = _("other members")
        default_permissions = ()  # Members are part of their tier, and share its permissions.

    def __str__(self) -> str:
        return self.who or self.client


def _per_user() -> list[str]:
    return ["user"]


def _requests() -> str:
    return REQUESTS


class Rule(Renamable):
    """A stored rule: which requests it covers and who shares a counter. It has `Limit` rows."""

    paths = models.JSONField(_("paths"), default=list, blank=True)
    views = models.JSONField(_("views"), default=list, blank=True)
    scopes = models.JSONField(_("DRF scopes"), default=list, blank=True)
    exclude = models.JSONField(_("except paths"), default=list, blank=True)
    methods = models.JSONField(_("methods"), default=list, blank=True)
    hosts = models.JSONField(_("hosts"), default=list, blank=True)
    only_with = models.JSONField(_("only with"), default=list, blank=True)
    key = models.JSONField(_("count per"), default=_per_user)
    mode = models.CharField(
        _("mode"),
        max_length=16,
        default=Mode.ENFORCE.value,
        choices=[
            (Mode.ENFORCE.value, _("Enforce")),
            (Mode.SHADOW.value, _("Shadow")),
            (Mode.OFF.value, _("Off")),
        ],
    )
    # While the rule is off: the mode that switching it on restores.
    last_mode = models.CharField(max_length=16, default=Mode.ENFORCE.value, editable=False)
    unit = models.CharField(_("unit"), max_length=MAX_UNIT, default=REQUESTS, blank=True)
    cost = models.PositiveIntegerField(_("cost"), default=1)
    count = models.JSONField(_("what counts"), default=_requests)
    lockout = models.JSONField(_("lockout"), default=list, blank=True)
    distinct = models.JSONField(_("count only different"), null=True, default=list, blank=True)
    known_browsers = models.BooleanField(_("known browsers"), default=False, db_default=False)
    challenge = models.BooleanField(_("challenge"), default=False, db_default=False)
    headers = models.BooleanField(_("show the quota"), null=True, blank=True, default=None)
    adaptive = models.BooleanField(_("adaptive"), default=False)
    shed_load = models.BooleanField(_("shed load"), default=False)
    prefetch = models.BooleanField(_("prefetch"), default=False, db_default=False)
    edge = models.BooleanField(_("at the edge"), default=False)
    on_outage = models.CharField(
        _("when Redis is down"),
        max_length=16,
        default=OnOutage.LOCAL.value,
        choices=[
            (OnOutage.LOCAL.value, _("Each process limits by itself")),
            (OnOutage.ALLOW.value, _("Allow everything")),
            (OnOutage.DENY.value, _("Refuse everything, with 503")),
        ],
    )

    class Meta:
        ordering = ["name"]
        required_db_features = NEEDS_JSON
        verbose_name = _("rule")
        verbose_name_plural = _("rules")

    def save(self, **kwargs: Any) -> None:
        rows = Rule.objects.using(kwargs.get("using") or router.db_for_write(Rule))
        if stored := self.pk and rows.filter(pk=self.pk).values_list("mode", "last_mode").first():
            mode, last_mode = stored
            self.last_mode = last_mode if mode == Mode.OFF else mode
        if kwargs.get("update_fields"):
            kwargs["update_fields"] = [*kwargs["update_fields"], "last_mode"]
        super().save(**kwargs)

    def as_data(self, limits: "list[Limit] | None" = None) -> dict[str, Any]:
        rows = self.limits.all() if limits is None else limits
        return _without_defaults(self) | {"limits": [row.as_data() for row in rows]}


class Limit(Watched):
    """One limit row of a rule: a rate or a concurrency limit, for one tier or for everyone."""

    rule = models.ForeignKey(Rule, models.CASCADE, related_name="limits")
    tier = models.CharField(_("tier"), max_length=MAX_NAME, blank=True, default="")
    rate = models.CharField(_("rate"), max_length=64, blank=True, default="")
    algorithm = models.CharField(
        _("algorithm"),
        max_length=32,
        blank=True,
        default="",
        choices=[
            (Algorithm.TOKEN_BUCKET.value, _("Token bucket")),
            (Algorithm.FIXED_WINDOW.value, _("Fixed window")),
            (Algorithm.SLIDING_WINDOW.value, _("Sliding window")),
            (Algorithm.SLIDING_LOG.value, _("Sliding log")),
            (Algorithm.LEAKY_BUCKET.value, _("Leaky bucket")),
        ],
    )
    burst = models.PositiveIntegerField(_("burst"), null=True, blank=True, default=None)
    concurrent = models.PositiveIntegerField(
        _("or concurrent"), null=True, blank=True, default=None
    )
    overage = models.BooleanField(_("overage"), default=False, db_default=False)

    class Meta:
        ordering = ["pk"]
        verbose_name = _("limit")
        verbose_name_plural = _("limits")
        default_permissions = ()  # Limits are part of their rule, and share its permissions.

    def __str__(self) -> str:
        return f"{self.tier} {self.rate}".strip()

    def as_data(self) -> dict[str, Any]:
        return _without_defaults(self)


def _without_defaults(row: models.Model) -> dict[str, Any]:
    return {
        field.name: value
        for field in row._meta.fields
        if field.editable
        and not field.primary_key
        and not field.is_relation
        and (value := getattr(row, field.name)) not in (field.get_default(), None)
    }


@receiver(renamed, sender=Tier)
def _follow_tier(row: Tier, using: str, **kwargs: Any) -> None:
    # A limit refers to its tier by name, because the built-in tiers have no row.
    Limit.objects.using(using).filter(tier=row.last_name).update(tier=row.name)
