"""`api.grant`, and the form for it on a client's page."""

import secrets
import time
from datetime import date
from typing import Any

from django import forms
from django.db import transaction
from django.utils.translation import gettext_lazy as _

from ratelimit_app.callers.members import is_site_user
from ratelimit_app.features.lists.models import Override
from ratelimit_app.features.usage.billing_months import as_stored
from ratelimit_app.features.usage.ledger import once_key
from ratelimit_app.features.usage.models import Once
from ratelimit_app.features.usage.top_ups import quota_of
from ratelimit_app.frameworks.code.given_keys import checks_for
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.rules.text import MAX_SHOWN
from ratelimit_app.stores.base import Op


class TopUpForm(forms.Form):
    """Its hidden id makes a double click count once."""

    units = forms.IntegerField(label=_("Add"), min_value=1, max_value=MAX_AMOUNT, localize=True)
    rule = forms.ChoiceField(label=_("To the quota of"))
    note = forms.CharField(label=_("Note"), max_length=200, required=False)
    click = forms.CharField(widget=forms.HiddenInput, initial=lambda: secrets.token_hex(8))

    def __init__(self, rules: list[str], data: Any = None) -> None:
        super().__init__(data, auto_id="top_up_%s")
        self.fields["rule"].choices = [(name, name) for name in rules]  # type: ignore[attr-defined]


def grant(
    runtime: Runtime, client: Any, rule_name: str, units: int, its_id: object, note: str = ""
) -> Override | None:
    """None if a grant with this id has been made already."""
    if type(units) is not int or not 1 <= units <= MAX_AMOUNT:
        raise ValueError(f"A grant is a whole number, at least 1 and at most {MAX_AMOUNT:,}.")
    if (rule := runtime.rulebook.rules.get(rule_name)) is None:
        raise ValueError(f"There is no rule {rule_name!r}.")
    (check,) = runtime.engine.drive(checks_for(rule, [client], "", runtime))
    looked = runtime.engine.drive(check.look(Op.LOOK, None))
    caller, quota = check.ticket.caller, quota_of(each.meter for each in looked.readings)
    if not (quota and quota.ledger and (owner := caller.billed_as(rule.key))):
        message = _(
            "%(client)s has no calendar quota above zero under %(rule)s that the ledger keeps."
        )
        raise ValueError(message % {"client": client, "rule": rule_name})
    now = check.ticket.now
    override = Override(
        who=caller.describe(rule.key)[:MAX_SHOWN],
        user_id=owner.id if is_site_user(owner) else None,
        client="" if is_site_user(owner) else str(owner),
        clients=[caller.client(rule.key)],
        rules=[rule.name],
        extra=units,
        note=note,
        granted_on=day_of(now, quota.zone),
        ends=as_stored(date.fromordinal(quota.days(now)[1])),
    )
    with transaction.atomic(primary()):
        if key := once_key("grant", quota.ledger, caller.client(rule.key), its_id):
            found = Once.objects.using(primary()).get_or_create(
                key=key, defaults={"at": time.time()}
            )
            if not found[1]:
                return None
        override.save(using=primary())
    return override
