import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0002_alert_kinds"),
    ]

    operations = [
        migrations.AddField(
            model_name="accessentry",
            name="client",
            field=models.CharField(
                blank=True, default="", max_length=250, verbose_name="other client"
            ),
        ),
        migrations.AddField(
            model_name="accessentry",
            name="who",
            field=models.CharField(blank=True, default="", editable=False, max_length=150),
        ),
        migrations.AddField(
            model_name="override",
            name="client",
            field=models.CharField(blank=True, default="", editable=False, max_length=250),
        ),
        migrations.AddField(
            model_name="record",
            name="counted_as",
            field=models.CharField(default="", max_length=32),
        ),
        migrations.AddField(
            model_name="record",
            name="owner",
            field=models.CharField(db_index=True, default="", max_length=250),
        ),
        migrations.AddField(
            model_name="rule",
            name="counted_as",
            field=models.CharField(blank=True, default="", editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="rule",
            name="headers",
            field=models.BooleanField(
                blank=True, default=None, null=True, verbose_name="show the quota"
            ),
        ),
        migrations.AddField(
            model_name="rule",
            name="hosts",
            field=models.JSONField(blank=True, default=list, verbose_name="hosts"),
        ),
        migrations.AddField(
            model_name="rule",
            name="last_name",
            field=models.CharField(blank=True, default="", editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="rule",
            name="only_with",
            field=models.JSONField(blank=True, default=list, verbose_name="only with"),
        ),
        migrations.AddField(
            model_name="tier",
            name="counted_as",
            field=models.CharField(blank=True, default="", editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="tier",
            name="last_name",
            field=models.CharField(blank=True, default="", editable=False, max_length=64),
        ),
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[
                    ("anonymous", "Credentials count as anonymous"),
                    ("blocks", "High block rate"),
                    ("field", "A rule’s field never appears"),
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
            name="Member",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("client", models.CharField(db_index=True, max_length=250, verbose_name="client")),
                ("who", models.CharField(blank=True, editable=False, max_length=150)),
                (
                    "tier",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="members",
                        to="ratelimit_app.tier",
                    ),
                ),
            ],
            options={
                "verbose_name": "other member",
                "verbose_name_plural": "other members",
                "ordering": ["who"],
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(fields=("tier", "client"), name="ratelimit_member")
                ],
            },
        ),
    ]
