"""Adds grants and clients' own quotas. Each running top-up becomes a grant, with what is left."""

import time
from collections import defaultdict
from datetime import date, timedelta
from typing import Any

import django.db.models.deletion
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.utils import timezone

from ratelimit_app.rules.rates import Rate, parse_rate

APP = "ratelimit_app"


def make_grants(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    def rows(name: str) -> Any:
        return apps.get_model(APP, name).objects.using(schema_editor.connection.alias)

    running = rows("Override").filter(ends__gt=timezone.now()).order_by("pk")
    rules = {rule.name: rule for rule in rows("Rule").prefetch_related("limits")}
    grants = defaultdict(list)  # By client and rule's name.
    for top_up in running.filter(extra__gt=0):
        if rule := rules.get(top_up.rules[0]):
            ends = top_up.ends
            if timezone.is_aware(ends):
                ends = ends.astimezone(timezone.get_default_timezone())
            grant = rows("Grant").create(
                client=top_up.clients[0],
                rule=rule.counted_as or rule.name,
                unit=rule.unit or "requests",
                owner=top_up.client or f"user:{top_up.user_id}",
                units=top_up.extra,
                at=time.time(),
                granted_on=top_up.granted_on or date.today(),
                ends=ends.date(),
                note=top_up.note,
            )
            grants[grant.client, rule.name].append(grant)
    overrides = list(running.filter(extra=0))
    for (client, name), own in grants.items():
        applying = [o for o in overrides if client in o.clients and name in (o.rules or [name])]
        draw_what_was_used(rows, own, rules[name], applying[-1].multiplier if applying else 1)
    rows("Override").filter(extra__gt=0).delete()


def draw_what_was_used(rows: Any, grants: list[Any], rule: Any, multiplier: float) -> None:
    """That is what was past the plan's quota, and has not been billed as overage."""
    account = {name: getattr(grants[0], name) for name in ("client", "rule", "unit")}
    months, ends = rows("Usage").filter(**account).order_by("start"), grants[-1].ends
    if not (month := months.last()) or not (rate := quota_of(rule, month.tier)):
        return
    if rate.period.unit == "month":
        year, index = divmod(ends.year * 12 + ends.month - 1 - rate.period.count, 12)
        first = date(year, index + 1, min(ends.day, 28))
        # The ledger knows the exact day, also where a billing month was short or long.
        within = months.filter(end__gt=first + timedelta(days=3)).first()
        first = within.start if within else ends
    else:
        first = ends - timedelta(seconds=rate.period.seconds)
    days = list(rows("DailyUsage").filter(**account, day__gte=first).order_by("day"))
    room = int(rate.amount * multiplier)
    for day in days:
        within_limit = max(0, day.counted - day.overage)
        owed = max(0, within_limit - room)
        room = max(0, room - within_limit)
        for grant in grants:
            if grant.granted_on <= day.day and (units := min(owed, grant.units - grant.used)):
                rows("Draw").create(**account, day=day.day, grant=grant, units=units)
                owed -= units
                grant.used += units
                grant.save(update_fields=["used"])
                more = models.F("granted") + units
                rows("DailyUsage").filter(pk=day.pk).update(granted=more)
                months.filter(start__lte=day.day, end__gt=day.day).update(granted=more)
        if day.overage > 0 and all(grant.used == grant.units for grant in grants):
            rows("Draw").create(**account, day=day.day, units=day.overage)  # It is refunded first.


def quota_of(rule: Any, tier: str) -> Rate | None:
    """The tier's longest calendar quota."""
    limits = list(rule.limits.all())
    by_tier = ([row for row in limits if row.tier == each] for each in (tier, "authenticated", ""))
    windows = [row for row in next(filter(None, by_tier), []) if row.rate]
    rates = [parse_rate(row.rate) for row in windows if row.algorithm in ("", "fixed_window")]
    quotas = [rate for rate in rates if rate and rate.period.follows_calendar]
    return max(quotas, key=lambda rate: rate.period.seconds, default=None)


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0015_abuse_fields"),
    ]

    operations = [
        migrations.AddField(
            model_name="dailyusage",
            name="granted",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="usage",
            name="granted",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.CreateModel(
            name="Grant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("client", models.CharField(max_length=32)),
                ("rule", models.CharField(max_length=80)),
                ("unit", models.CharField(max_length=32)),
                ("owner", models.CharField(max_length=250)),
                ("units", models.BigIntegerField()),
                ("used", models.BigIntegerField(default=0)),
                ("taken_back", models.BigIntegerField(default=0)),
                ("at", models.FloatField()),
                ("granted_on", models.DateField()),
                ("ends", models.DateField(null=True)),
                ("note", models.CharField(blank=True, max_length=200)),
                ("once", models.CharField(max_length=32, null=True, unique=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["client", "rule"], name="ratelimit_grant")],
            },
        ),
        migrations.CreateModel(
            name="OwnQuota",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("client", models.CharField(max_length=32)),
                ("rule", models.CharField(max_length=80)),
                ("unit", models.CharField(max_length=32)),
                ("units", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("client", "rule", "unit"), name="ratelimit_own_quota"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Draw",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("client", models.CharField(max_length=32)),
                ("rule", models.CharField(max_length=80)),
                ("unit", models.CharField(max_length=32)),
                ("day", models.DateField(db_index=True)),
                ("units", models.BigIntegerField()),
                (
                    "grant",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="ratelimit_app.grant",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["client", "day"], name="ratelimit_draw")],
            },
        ),
        migrations.RunPython(make_grants, migrations.RunPython.noop),
        # The columns stay, with their defaults, because 0.3 workers still read and write them.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField("override", "extra"),
                migrations.RemoveField("override", "granted_on"),
            ]
        ),
    ]
