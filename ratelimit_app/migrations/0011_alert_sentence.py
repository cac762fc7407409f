from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0010_prefetch"),
    ]

    operations = [
        migrations.AddField(
            model_name="alert",
            name="sentence",
            field=models.JSONField(editable=False, null=True),
        ),
    ]
