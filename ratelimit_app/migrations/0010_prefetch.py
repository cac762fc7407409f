from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0009_list_sources_and_record_costs"),
    ]

    operations = [
        migrations.AddField(
            model_name="rule",
            name="prefetch",
            field=models.BooleanField(db_default=False, default=False, verbose_name="prefetch"),
        ),
    ]
