"""`api.grant`, `api.balance` and `api.set_quota`."""

import time
from contextlib import suppress
from datetime import date
from typing import Any

from django.db import IntegrityError, transaction
from django.db.transaction import TransactionManagementError
from django.utils.translation import gettext as _

from ratelimit_app.features.usage import stored_ledger
from ratelimit_app.features.usage.ledger import Account, Id, once_key
from ratelimit_app.features.usage.models import Grant, Once, OwnQuota
from ratelimit_app.features.usage.record import quota_of
from ratelimit_app.features.usage.restore import counters_of, mark
from ratelimit_app.features.usage.statements import balance_of, running_grants
from ratelimit_app.frameworks.code.given_keys import checks_for
from ratelimit_app.models.database import primary
from ratelimit_app.process.runtime import current
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.calendar import day_of
from ratelimit_app.rules.rates import MAX_AMOUNT
from ratelimit_app.stores.base import Op


def grant(
    client: Any,
    rule: str,
    units: int,
    *,
    id: Id = None,  # noqa: A002
    rolls_over: bool = False,
) -> bool:
    """Give the client units past its quota, under the admin's rule of this name.

    They end when the quota renews, unless they roll over. Negative units take back what is unused.
    With an `id`, a repeated call does nothing, and returns False.
    """
    return ClientQuota(_with_latest_rules(), client, rule).grant(units, id, rolls_over) is not None


def balance(client: Any, rule: str) -> int:
    """The client's granted units that are left, under the admin's rule of this name."""
    quota = ClientQuota(_with_latest_rules(), client, rule)
    return balance_of(quota.account, quota.today)


def set_quota(client: Any, rule: str, units: int | None) -> None:
    """Give the client's calendar quota this amount, in place of its tier's. None ends that."""
    ClientQuota(_with_latest_rules(), client, rule).set_amount(units)


class ClientQuota:
    """One client's calendar quota under one rule. Raises ValueError if it is not in the ledger."""

    def __init__(self, runtime: Runtime, client: Any, rule_name: str) -> None:
        runtime.catch_up()  # Earlier usage is billed by the quota and the grants of its time.
        if (rule := runtime.rulebook.rules.get(rule_name)) is None:
            raise ValueError(f"There is no rule {rule_name!r}.")
        self._runtime = runtime
        self._client = client
        self._rule = rule
        ticket = self._look()
        name = runtime.rulebook.naming.in_ledger(rule)
        if not name or not (owner := ticket.caller.billed_as(rule.key)):
            raise self._error(_("The rule %(rule)s keeps no account of %(client)s."))
        self._owner = str(owner)
        self.account = Account(ticket.caller.client(rule.key), name, rule.unit)
        self.today = day_of(ticket.now, runtime.rulebook.zone)
        meter = quota_of(reading.meter for reading in ticket.decision.everything)
        # None if the client's tier has no calendar quota.
        self._renews_on = date.fromordinal(meter.days(ticket.now)[1]) if meter else None

    def grant(self, units: int, its_id: Id, rolls_over: bool, note: str = "") -> Grant | None:
        """Returns the new row, or None if a grant with this id has been made already."""
        if type(units) is not int or not 1 <= abs(units) <= MAX_AMOUNT:
            raise ValueError(f"A grant is a whole number other than 0, up to {MAX_AMOUNT:,}.")
        if units > 0:
            self._require_calendar_quota()
        once = once_key("grant", self.account.rule, self.account.client, its_id)
        if once and Once.objects.using(primary()).filter(key=once).exists():
            return None  # Release 0.3 kept the ids of grants in that table.
        try:
            with transaction.atomic(primary()):
                row = Grant.objects.using(primary()).create(
                    **self.account._asdict(),
                    owner=self._owner,
                    units=units if units > 0 else -self._take_back(-units, rolls_over),
                    at=time.time(),
                    granted_on=self.today,
                    ends=None if rolls_over else self._renews_on,
                    note=note,
                    once=once or None,
                )
                self._recheck_counters()
        except IntegrityError:
            return None
        return row

    def set_amount(self, units: int | None) -> None:
        """Give the client a quota of its own. None goes back to its tier's."""
        if units is not None and (type(units) is not int or not 0 <= units <= MAX_AMOUNT):
            raise ValueError(f"A quota is a whole number from 0 to {MAX_AMOUNT:,}, or None.")
        rows = OwnQuota.objects.using(primary())
        with transaction.atomic(primary()):
            if units is None:
                rows.filter(**self.account._asdict()).delete()
            else:
                self._require_calendar_quota()
                rows.update_or_create(**self.account._asdict(), defaults={"units": units})
            self._recheck_counters()

    def _look(self) -> Ticket:
        """Read the client's counters. That also checks any marked one against the ledger."""
        drive = self._runtime.engine.drive
        (check,) = drive(checks_for(self._rule, [self._client], "", self._runtime))
        drive(check.look(Op.LOOK, None))
        return check.ticket

    def _require_calendar_quota(self) -> None:
        if self._renews_on is None:
            raise self._error(
                _("Under %(rule)s, the plan of %(client)s has no daily, weekly or monthly quota.")
            )

    def _error(self, message: str) -> ValueError:
        return ValueError(message % {"client": self._client, "rule": self._rule.name})

    def _take_back(self, units: int, rolls_over: bool) -> int:
        """Take back unused units, from the newest grants of that sort first. Returns how many."""
        rows = sorted(
            running_grants(self.account, self.today).select_for_update(),
            key=lambda each: ((each.ends is None) != rolls_over, -each.pk),
        )
        taken = 0
        for row in rows:
            if part := min(units - taken, row.unused):
                row.taken_back += part
                row.save(update_fields=["taken_back"])
                taken += part
        return taken

    def _recheck_counters(self) -> None:
        """Have the client's counters ask the ledger again, once the change is committed."""
        engine = self._runtime.engine
        counters = counters_of(self.account.client, self._rule, self._runtime.rulebook.naming)

        def mark_counters() -> None:
            mark(engine.store, counters)
            engine.refusal_cache.clear()

        def check_counters() -> None:
            mark_counters()
            self._look()  # Now, because the next request may find the keeper slow.

        # The keeper marks them too, in case this process cannot, or a check is under way.
        stored_ledger.keep_marks(counters)
        if self._runtime.in_tests:  # A test's transaction is never committed.
            mark_counters()
        else:
            with suppress(TransactionManagementError):  # Commits are manual on this site.
                transaction.on_commit(check_counters, primary(), robust=True)


def _with_latest_rules() -> Runtime:
    runtime = current()
    if not runtime.ready:
        runtime.get_ready()
    runtime.refresh()  # The rule may have been saved a moment ago.
    return runtime
