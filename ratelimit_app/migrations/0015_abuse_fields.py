from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0014_address_lists"),
    ]

    operations = [
        migrations.AddField(
            model_name="rule",
            name="challenge",
            field=models.BooleanField(db_default=False, default=False, verbose_name="challenge"),
        ),
        migrations.AddField(
            model_name="rule",
            name="distinct",
            field=models.JSONField(
                blank=True, default=list, null=True, verbose_name="count only different"
            ),
        ),
        migrations.AddField(
            model_name="rule",
            name="known_browsers",
            field=models.BooleanField(
                db_default=False, default=False, verbose_name="known browsers"
            ),
        ),
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[
                    ("anonymous", "Credentials count as anonymous"),
                    ("blocks", "High block rate"),
                    ("field", "A rule’s field never appears"),
                    ("login", "A login has no rule"),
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
    ]
