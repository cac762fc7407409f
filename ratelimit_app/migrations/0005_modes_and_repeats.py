from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0004_usage"),
    ]

    operations = [
        migrations.AddField(
            model_name="record",
            name="repeats",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="rule",
            name="last_mode",
            field=models.CharField(default="enforce", editable=False, max_length=16),
        ),
    ]
