from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0008_versions_and_imports"),
    ]

    operations = [
        migrations.AddField(
            model_name="accessentry",
            name="is_from_list",
            field=models.BooleanField(db_default=False, default=False, editable=False),
        ),
        migrations.AddField(
            model_name="record",
            name="asked",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="record",
            name="rule_tier",
            field=models.CharField(db_default="", default="", max_length=64),
        ),
    ]
