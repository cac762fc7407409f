from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0006_shedding_learning_edge"),
    ]

    operations = [
        migrations.CreateModel(
            name="Once",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("at", models.FloatField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="dailyusage",
            name="overage",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="limit",
            name="overage",
            field=models.BooleanField(db_default=False, default=False, verbose_name="overage"),
        ),
        migrations.AddField(
            model_name="override",
            name="extra",
            field=models.BigIntegerField(
                db_default=0, default=0, editable=False, verbose_name="extra units"
            ),
        ),
        migrations.AddField(
            model_name="override",
            name="granted_on",
            field=models.DateField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="usage",
            name="overage",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
    ]
