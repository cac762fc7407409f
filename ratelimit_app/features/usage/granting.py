"""`api.grant`, `api.balance` and `api.set_quota`."""

import time
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from django.db import IntegrityError, transaction
from django.db.transaction import TransactionManagementError
from django.utils.translation import gettext_lazy as _

from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.ledger import Account, once_key
from ratelimit_app.features.usage.models import Grant, Once, OwnQuota
from ratelimit_app.features.usage.record import quota_of
from ratelimit_app.features.usage.restore import counters_of, mark
from ratelimit_app.features.usage.statements import balance_of, running_grants
from ratelimit_app.frameworks.code.given_keys import checks_for
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.stores.base import Key, Op


class Quota(NamedTuple):
    """One client's calendar quota under one rule, as it is now."""

    account: Account
    owner: str
    counters: list[Key]  # Those of any tier.
    today: date
    renews_on: date | None  # None if the client's tier has no such quota.


def quota_for(runtime: Runtime, client: Any, rule_name: str) -> Quota:
    """Raises ValueError if the ledger keeps nothing of this client under the rule."""
    if (rule := runtime.rulebook.rules.get(rule_name)) is None:
        raise ValueError(f"There is no rule {rule_name!r}.")
    naming = runtime.rulebook.naming
    (check,) = runtime.engine.drive(checks_for(rule, [client], "", runtime))
    looked = runtime.engine.drive(check.look(Op.LOOK, None))
    caller, now = check.ticket.caller, check.ticket.now
    if not (name := naming.in_ledger(rule)) or not (owner := caller.billed_as(rule.key)):
        message = _("The rule %(rule)s keeps no account of %(client)s.")
        raise ValueError(message % {"client": client, "rule": rule_name})
    account = Account(caller.client(rule.key), name, rule.unit)
    meter = quota_of(each.meter for each in looked.everything)
    return Quota(
        account,
        str(owner),
        counters_of(account.client, rule, naming),
        day_of(now, runtime.rulebook.zone),
        date.fromordinal(meter.days(now)[1]) if meter else None,
    )


def grant(
    runtime: Runtime,
    client: Any,
    rule_name: str,
    units: int,
    its_id: object,
    rolls_over: bool = False,
    note: str = "",
) -> Grant | None:
    """None if a grant with this id has been made already. A negative one says what it took back."""
    if type(units) is not int or not 1 <= abs(units) <= MAX_AMOUNT:
        raise ValueError(f"A grant is a whole number other than 0, up to {MAX_AMOUNT:,}.")
    runtime.catch_up()  # What was used before the grant must be saved before it.
    quota = quota_for(runtime, client, rule_name)
    if units > 0:
        _need_quota(quota, client, rule_name)
    once = once_key("grant", quota.account.rule, quota.account.client, its_id) or None
    row = Grant(
        **quota.account._asdict(),
        owner=quota.owner,
        units=units,
        at=time.time(),
        granted_on=quota.today,
        ends=None if rolls_over else quota.renews_on,
        note=note,
        once=once,
    )
    if once and Once.objects.using(primary()).filter(key=once).exists():  # By an earlier release.
        return None
    try:
        with transaction.atomic(primary()):
            if units < 0:
                row.units = -_take_back(quota, -units, rolls_over)
            row.save(using=primary())
            _announce(quota, runtime, client, rule_name)
    except IntegrityError:
        return None
    return row


def balance(runtime: Runtime, client: Any, rule_name: str) -> int:
    runtime.catch_up()
    quota = quota_for(runtime, client, rule_name)
    return balance_of(quota.account, quota.today)


def set_quota(runtime: Runtime, client: Any, rule_name: str, units: int | None) -> None:
    if units is not None and (type(units) is not int or not 0 <= units <= MAX_AMOUNT):
        raise ValueError(f"A quota is a whole number from 0 to {MAX_AMOUNT:,}, or None.")
    runtime.catch_up()  # What was used before the change is billed by the quota of that time.
    quota = quota_for(runtime, client, rule_name)
    rows, account = OwnQuota.objects.using(primary()), quota.account._asdict()
    with transaction.atomic(primary()):
        if units is None:
            rows.filter(**account).delete()
        else:
            _need_quota(quota, client, rule_name)
            rows.update_or_create(**account, defaults={"units": units})
        _announce(quota, runtime, client, rule_name)


def _need_quota(quota: Quota, client: Any, rule_name: str) -> None:
    if quota.renews_on is None:
        message = _("Under %(rule)s, the plan of %(client)s has no daily, weekly or monthly quota.")
        raise ValueError(message % {"client": client, "rule": rule_name})


def _take_back(quota: Quota, units: int, rolls_over: bool) -> int:
    """From the newest grants of the same sort first. Returns how many units were still unused."""
    rows = sorted(
        running_grants(quota.account, quota.today).select_for_update(),
        key=lambda each: ((each.ends is None) != rolls_over, -each.pk),
    )
    taken = 0
    for row in rows:
        if part := min(units - taken, row.unused):
            row.taken_back += part
            row.save(update_fields=["taken_back"])
            taken += part
    return taken


def _announce(quota: Quota, runtime: Runtime, client: Any, rule_name: str) -> None:
    """Have the client's counters ask the ledger again, once the change is committed."""

    def mark_counters() -> None:
        mark(runtime.engine.store, quota.counters)
        runtime.engine.refusal_cache.clear()

    def check_counters() -> None:
        mark_counters()
        quota_for(runtime, client, rule_name)  # The next request may find the keeper slow.

    # The keeper marks them too, in case this process cannot, or a check is under way.
    stored_ledger.keep_marks(quota.counters)
    if runtime.in_tests:  # A test's transaction is never committed.
        mark_counters()
    else:
        with suppress(TransactionManagementError):  # Commits are manual on this site.
            transaction.on_commit(check_counters, primary(), robust=True)
