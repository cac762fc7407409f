from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0005_modes_and_repeats"),
    ]

    operations = [
        migrations.AddField(
            model_name="record",
            name="overload",
            field=models.CharField(default="", max_length=16),
        ),
        migrations.AddField(
            model_name="rule",
            name="edge",
            field=models.BooleanField(default=False, verbose_name="at the edge"),
        ),
        migrations.AddField(
            model_name="rule",
            name="shed_load",
            field=models.BooleanField(default=False, verbose_name="shed load"),
        ),
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[
                    ("anonymous", "Credentials count as anonymous"),
                    ("blocks", "High block rate"),
                    ("field", "A rule’s field never appears"),
                    ("overload", "The site is overloaded"),
                    ("proxy", "Clients share a proxy’s address"),
                    ("quota", "Quota nearly used"),
                    ("redis_down", "Redis failed"),
                    ("redis_up", "Redis is back"),
                ],
                max_length=16,
                verbose_name="kind",
            ),
        ),
        migrations.CreateModel(
            name="Traffic",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("series", models.CharField(max_length=32)),
                ("tier", models.CharField(max_length=64)),
                ("period", models.IntegerField()),
                ("at", models.BigIntegerField()),
                ("is_closed", models.BooleanField(default=False)),
                ("peaks", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["series"], name="ratelimit_a_series_8af6b1_idx"),
                    models.Index(fields=["is_closed", "at"], name="ratelimit_a_is_clos_1d017e_idx"),
                ],
            },
        ),
    ]
