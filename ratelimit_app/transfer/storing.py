"""Writes a rule to the database. Each write first keeps the version that it replaces."""

from django.db import transaction

from ratelimit_app import models
from ratelimit_app.conf import read_config
from ratelimit_app.models.database import primary
from ratelimit_app.process.publication import read_stored
from ratelimit_app.process.snapshot import site_of
from ratelimit_app.rules.rule import Mode
from ratelimit_app.transfer.difference import Data, rule_difference


def store_rule(data: Data) -> models.Rule:
    """Add a rule with its limits, or replace the one that has its name."""
    row = models.Rule(**{name: value for name, value in data.items() if name != "limits"})
    if stored := models.Rule.objects.using(primary()).filter(name=row.name).first():
        models.Change.keep(stored)
        stored.limits.all().delete()
        row.pk = stored.pk
    row.save()
    models.Limit.objects.bulk_create(models.Limit(rule=row, **limit) for limit in data["limits"])
    return row


def store_mode(row: models.Rule, mode: str) -> str:
    """Change a rule's mode. Returns the difference, for its history."""
    models.Change.keep(row)
    before = row.as_data()
    row.mode = mode
    row.save(update_fields=["mode"])
    return rule_difference(before, row.as_data())


def switch(name: str, is_on: bool) -> str:
    """Switch a rule off, or back to the mode that it had before. Returns its mode."""
    rules = models.Rule.objects.using(primary())
    with transaction.atomic(primary()):
        if (row := rules.filter(name=name).first()) is None:
            known = ", ".join(rules.values_list("name", flat=True)[:20]) or "none"
            raise ValueError(f"There is no rule {name!r}. Rules: {known}.")
        if is_on == (row.mode != Mode.OFF):
            return row.mode
        text = store_mode(row, row.last_mode if is_on else Mode.OFF.value)
        if is_on:  # Refuse a rule that is not valid, since it would limit nothing.
            read_stored(row.as_data(), site_of(read_config()))
        command = "ratelimit enable" if is_on else "ratelimit disable"
        models.Change.keep(row, command=command, text=text)
    return row.mode
