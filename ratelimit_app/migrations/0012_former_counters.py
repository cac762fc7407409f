"""Notes which former counters the site may have in Redis. `usage.carry_over` reads the notes."""

from datetime import timedelta

from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.recorder import MigrationRecorder

APP = "ratelimit_app"
FIRST, SECOND = "0001_initial", "0002_alert_kinds"  # Release 0.1 had only the first.
WITHIN_ONE_RUN = timedelta(seconds=2)


def note_former_counters(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    connection = schema_editor.connection
    markers = apps.get_model(APP, "Marker").objects.using(connection.alias)
    recorded = MigrationRecorder(connection).migration_qs.filter(app=APP)
    applied = dict(recorded.values_list("name", "applied"))
    if abs(applied[SECOND] - applied[FIRST]) > WITHIN_ONE_RUN:
        markers.get_or_create(name="had-release-0.1")
    # Earlier releases did not note which names in KEYS were functions.
    if apps.get_model(APP, "Rule").objects.using(connection.alias).exists():
        markers.get_or_create(name="had-any-function")


class Migration(migrations.Migration):
    dependencies = [
        (APP, "0011_alert_sentence"),
    ]

    operations = [
        migrations.RunPython(note_former_counters, migrations.RunPython.noop),
    ]
