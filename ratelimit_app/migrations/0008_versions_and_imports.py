import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0007_top_ups_and_overage"),
    ]

    operations = [
        migrations.CreateModel(
            name="Imported",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=8)),
                ("name", models.CharField(max_length=64)),
                ("data", models.JSONField()),
                ("file", models.CharField(max_length=150)),
            ],
            options={
                "default_permissions": (),
                "required_db_features": ["supports_json_field"],
            },
        ),
        migrations.AddField(
            model_name="change",
            name="data",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="change",
            name="logged",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[
                    ("anonymous", "Credentials count as anonymous"),
                    ("blocks", "High block rate"),
                    ("field", "A rule’s field never appears"),
                    ("missing", "Code names a missing rule"),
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
        migrations.AlterField(
            model_name="change",
            name="rule",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="changes",
                to="ratelimit_app.rule",
            ),
        ),
    ]
