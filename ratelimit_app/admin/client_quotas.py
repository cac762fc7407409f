"""The quotas on a client's page: their grants, and the forms that change them."""

from collections.abc import Sequence
from typing import Any

from django.contrib.humanize.templatetags.humanize import intcomma
from django.db.models import Sum
from django.utils.translation import gettext as _

from ratelimit_app.callers.subjects import Subject, of_row
from ratelimit_app.features.history.standing import Standing
from ratelimit_app.features.usage import reading
from ratelimit_app.features.usage.granting import ClientQuota
from ratelimit_app.features.usage.models import Grant
from ratelimit_app.features.usage.quota_forms import OwnQuotaForm, QuotaForm, TopUpForm
from ratelimit_app.features.usage.statements import running_grants
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.keys import USER

GRANTS_LISTED = 50


class Quotas:
    """The quotas that take grants: the subject's own, and those of its organisation."""

    def __init__(self, subject: Subject, standings: Sequence[Standing], runtime: Runtime) -> None:
        self._subject = subject
        self._runtime = runtime
        self._standings = {
            each.rule: each
            for each in standings
            if subject.id and not each.record and any(m.takes_grants for m in each.meters)
            if subject.holds_credentials or USER not in each.meters[0].rule.key
        }

    def forms(self, last_refused_by: str = "", data: Any = None) -> dict[str, QuotaForm]:
        """The forms, by the name of their action. The quota that most needs units is first."""

        def urgency(each: Standing) -> tuple[bool, ...]:
            quotas = [r for r in each.decision.readings if r.meter.takes_grants]
            is_used_up = any(not r.remaining for r in quotas)
            return any(r.short for r in quotas), each.rule == last_refused_by, is_used_up

        labels = {
            each.rule: _("%(rule)s: %(unit)s of %(who)s") % self._words(each.rule)
            for each in sorted(self._standings.values(), key=urgency, reverse=True)
        }
        return {
            "top_up": TopUpForm(labels, data, auto_id="top_up_%s"),
            "own_quota": OwnQuotaForm(labels, data, auto_id="own_quota_%s"),
        }

    def __bool__(self) -> bool:
        return bool(self._standings)

    def grants(self) -> list[dict[str, Any]]:
        """The rows of the table of grants, with the latest first."""
        others = {each.client: self._words(rule)["who"] for rule, each in self._standings.items()}
        names = dict.fromkeys(self._subject.clients, self._subject.label) | others
        rows = Grant.objects.using(primary()).filter(client__in=names).order_by("-pk")
        today = reading.today(self._runtime)
        rule_names = reading.RuleNames(self._runtime)
        return [
            {
                "row": row,
                "who": names[row.client],
                "rule": rule_names[row.rule],
                "left": row.left_on(today),
                "expired": row.unused - row.left_on(today),
            }
            for row in rows[:GRANTS_LISTED]
        ]

    def top_up(self, rule: str, units: int, rolls_over: bool, note: str, click: str) -> str | None:
        """Grant units, or take them back. Returns a message, or None for a repeated click."""
        owner = self.owner_of(rule)
        with owner.in_its_tenant():
            quota = ClientQuota(self._runtime, owner.row, rule)
            row = quota.grant(units, f"{click} {units} {rolls_over}", rolls_over, note)
        if row is None:
            return None
        words = self._words(rule) | {"units": intcomma(abs(row.units))}
        if units > 0:
            return _("Granted %(units)s %(unit)s to %(who)s, under %(rule)s.") % words
        done = _("Took back %(units)s %(unit)s from %(who)s, under %(rule)s.") % words
        used = running_grants(quota.account, quota.today).aggregate(all=Sum("used"))["all"] or 0
        if too_late := min(row.units - units, int(used)):
            done += " " + _("Already used: %s.") % intcomma(too_late)
        return done

    def set_own(self, rule: str, units: int | None) -> str:
        """Set the client's own quota, or end it. Returns a message."""
        owner = self.owner_of(rule)
        with owner.in_its_tenant():
            ClientQuota(self._runtime, owner.row, rule).set_amount(units)
        words = self._words(rule)
        if units is None:
            return _("Under %(rule)s, %(who)s has the quota of its tier.") % words
        words["units"] = intcomma(units)
        return _("Under %(rule)s, %(who)s has its own quota of %(units)s %(unit)s.") % words

    def owner_of(self, rule: str) -> Subject:
        """The client whose quota it is."""
        owner = self._standings[rule].owner
        if owner is None or owner.id == self._subject.id:
            return self._subject
        if (row := self._runtime.kinds.fetch_all([owner.id]).get(owner.id)) is None:
            raise ValueError(_("The client that has this quota has been deleted."))
        with self._subject.in_its_tenant():
            return of_row(row, self._runtime)

    def _words(self, rule: str) -> dict[str, str]:
        standing = self._standings[rule]
        who = self._subject.label
        if (owner := standing.owner) and owner.id != self._subject.id:
            who = owner.name or str(owner.id)
        return {"rule": rule, "unit": standing.meters[0].rule.unit, "who": who}
