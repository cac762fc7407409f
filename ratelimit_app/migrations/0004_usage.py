from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0003_clients"),
    ]

    operations = [
        migrations.CreateModel(
            name="LedgerWriter",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("batch", models.BigIntegerField()),
                ("at", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Milestone",
            fields=[
                ("key", models.CharField(max_length=80, primary_key=True, serialize=False)),
                ("details", models.JSONField()),
                ("is_announced", models.BooleanField(db_index=True, default=False)),
                ("expires_at", models.FloatField(db_index=True)),
            ],
            options={
                "default_permissions": (),
                "required_db_features": ["supports_json_field"],
            },
        ),
        migrations.CreateModel(
            name="UsageReset",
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
                ("at", models.FloatField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="rule",
            name="unit",
            field=models.CharField(
                blank=True, default="requests", max_length=32, verbose_name="unit"
            ),
        ),
        migrations.CreateModel(
            name="DailyUsage",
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
                ("owner", models.CharField(max_length=250)),
                ("used", models.BigIntegerField(default=0)),
                ("counted", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("client", "day", "rule", "unit"), name="ratelimit_day"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Doubt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("client", models.CharField(max_length=32)),
                ("counter", models.CharField(max_length=16)),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("client", "counter"), name="ratelimit_doubt")
                ],
            },
        ),
        migrations.CreateModel(
            name="Usage",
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
                ("start", models.DateField()),
                ("end", models.DateField(db_index=True)),
                ("next_end", models.DateField()),
                ("owner", models.CharField(max_length=250)),
                ("used", models.BigIntegerField(default=0)),
                ("tier", models.CharField(max_length=64)),
                ("quota", models.BigIntegerField(null=True)),
            ],
            options={
                "verbose_name": "usage",
                "verbose_name_plural": "usage",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("client", "start", "rule", "unit"), name="ratelimit_month"
                    )
                ],
            },
        ),
    ]
