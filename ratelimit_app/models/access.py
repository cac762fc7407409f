"""Allow and deny entries. They are in the database so that they outlast Redis."""

from django.conf import settings
from django.db import models
from django.utils.translation import gettext_lazy as _

from ratelimit_app.core.access import Verdict
from ratelimit_app.models.markers import Marker, Watched


class AccessEntry(Watched):
    marker = Marker.ACCESS

    action = models.CharField(
        _("action"),
        max_length=8,
        default=Verdict.DENY.value,
        choices=[(Verdict.DENY.value, _("Deny")), (Verdict.ALLOW.value, _("Allow"))],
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
    note = models.CharField(_("note"), max_length=200, blank=True)
    ends = models.DateTimeField(_("ends"), null=True, blank=True)

    class Meta:
        ordering = ["-pk"]
        verbose_name = _("allow or deny entry")
        verbose_name_plural = _("allow and deny list")

    def __str__(self) -> str:
        return f"{self.get_action_display()} {self.user or self.network}"
