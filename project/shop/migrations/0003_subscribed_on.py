from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("shop", "0002_organisations"),
    ]

    operations = [
        migrations.AddField(
            model_name="organisation",
            name="subscribed_on",
            field=models.DateField(blank=True, null=True),
        ),
    ]
