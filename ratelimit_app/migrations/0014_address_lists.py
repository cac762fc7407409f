"""Adds named lists, and makes one of each paste. Every address is treated as it was before.

The marker of the entries stays as it is, so that running 0.3 workers keep the entries they hold.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from ipaddress import ip_network
from itertools import count, groupby
from typing import Any

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.utils import timezone

APP = "ratelimit_app"
MOST_TYPED = 20  # Before 0.3, a paste shows only as a longer run of entries that are alike.
BATCH = 500


def make_lists(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    entries, lists, markers = (
        apps.get_model(APP, name).objects.using(schema_editor.connection.alias)
        for name in ("AccessEntry", "AddressList", "Marker")
    )
    fields = ("pk", "network", "action", "note", "ends", "is_from_list")
    rows = entries.filter(user=None, client="").order_by("pk").values_list(*fields, named=True)
    pastes: dict[Any, dict[int, str]] = defaultdict(dict)
    for row, network in movable(rows):
        pastes[paste_of(row)][row.pk] = network
    taken: set[str] = set()
    # A list has one action and one end. Of those with one note, the newest gets the plain name.
    for (note, action, ends), paste in sorted(pastes.items(), key=lambda each: -max(each[1])):
        networks = dict.fromkeys(paste.values())
        lists.create(
            name=free_name(note.strip() or "pasted", taken),
            action=action,
            ends=ends,
            networks="\n".join(networks),
            size=len(networks),
            added=len(networks),
            loaded_at=timezone.now(),
        )
        pks = list(paste)
        for start in range(0, len(pks), BATCH):
            entries.filter(pk__in=pks[start : start + BATCH]).delete()
    if pastes:
        markers.update_or_create(name="address-lists", defaults={"value": secrets.token_hex(8)})


def paste_of(row: Any) -> Any:
    return row.note, row.action, row.ends


def movable(rows: Any) -> Iterator[tuple[Any, str]]:
    """The pasted entries, oldest first, each with its network.

    One that overrules an older entry stays an entry, because in a list it would lose.
    """
    now = timezone.now()
    actions: dict[str, set[str]] = defaultdict(set)  # Of the entries in force so far, by network.
    for _paste, alike in groupby(rows, paste_of):
        run = list(alike)
        unflagged = sum(not row.is_from_list for row in run)
        for row in run:
            if row.action not in ("allow", "deny") or not (network := spelt(row.network)):
                continue
            if has_force := row.ends is None or row.ends > now:
                actions[network].add(row.action)
            overrules = has_force and len(actions[network]) > 1
            if (row.is_from_list or unflagged > MOST_TYPED) and not overrules:
                yield row, network


def spelt(text: str) -> str:
    """A network as lists spell it, or nothing if it is invalid."""
    try:
        network = ip_network(text, strict=False)
        if inside := getattr(network.network_address, "ipv4_mapped", None):
            network = ip_network((inside, network.prefixlen - 96))
    except ValueError:
        return ""
    return str(network.network_address if network.num_addresses == 1 else network)


def free_name(note: str, taken: set[str]) -> str:
    names = (note if n == 1 else f"{note[:190]} ({n})" for n in count(1))
    name = next(name for name in names if name.casefold() not in taken)  # MySQL ignores case.
    taken.add(name.casefold())
    return name


def make_entries(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Going back. The newest entry wins there, so the order is allow, deny, single entries."""
    alias, entry = schema_editor.connection.alias, apps.get_model(APP, "AccessEntry")
    lists = apps.get_model(APP, "AddressList").objects.using(alias).exclude(action="tier")
    entries = entry.objects.using(alias)
    singles = list(entries.exclude(ends__lte=timezone.now()).order_by("pk"))
    pasted = [
        entry(network=each, action=row.action, note=row.name, ends=row.ends, is_from_list=True)
        for row in lists.order_by("action")
        for each in row.networks.split()
    ]
    entries.bulk_create(pasted, BATCH)
    listed = {each.network for each in pasted}
    for single in singles:
        if spelt(single.network) in listed:
            single.delete()
            single.save(using=alias)


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0013_unknowns"),
    ]

    operations = [
        migrations.CreateModel(
            name="AddressList",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True, verbose_name="name")),
                (
                    "action",
                    models.CharField(
                        choices=[("deny", "Deny"), ("allow", "Allow"), ("tier", "Give a tier")],
                        default="deny",
                        max_length=8,
                        verbose_name="action",
                    ),
                ),
                ("tier", models.CharField(blank=True, max_length=64, verbose_name="tier")),
                ("ends", models.DateTimeField(blank=True, null=True, verbose_name="ends")),
                ("networks", models.TextField(editable=False)),
                (
                    "size",
                    models.PositiveIntegerField(default=0, editable=False, verbose_name="size"),
                ),
                ("loaded_at", models.DateTimeField(editable=False, verbose_name="loaded")),
                ("added", models.PositiveIntegerField(default=0, editable=False)),
                ("removed", models.PositiveIntegerField(default=0, editable=False)),
            ],
            options={
                "verbose_name": "address list",
                "verbose_name_plural": "address lists",
                "ordering": ["name"],
            },
        ),
        migrations.RunPython(make_lists, make_entries),
        # The column stays, with its default, because 0.3 workers still read and write it.
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.RemoveField("accessentry", "is_from_list")]
        ),
    ]
