from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("ratelimit_app", "0013_unknowns"),
    ]

    operations = [
        migrations.CreateModel(
            name="AddressList",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True, verbose_name="name")),
                (
                    "action",
                    models.CharField(
                        choices=[("deny", "Deny"), ("allow", "Allow"), ("tier", "Give a tier")],
                        default="deny",
                        max_length=8,
                        verbose_name="action",
                    ),
                ),
                ("tier", models.CharField(blank=True, max_length=64, verbose_name="tier")),
                ("ends", models.DateTimeField(blank=True, null=True, verbose_name="ends")),
                ("networks", models.TextField(editable=False)),
                (
                    "size",
                    models.PositiveIntegerField(default=0, editable=False, verbose_name="size"),
                ),
                ("loaded_at", models.DateTimeField(editable=False, verbose_name="loaded")),
                ("added", models.PositiveIntegerField(default=0, editable=False)),
                ("removed", models.PositiveIntegerField(default=0, editable=False)),
            ],
            options={
                "verbose_name": "address list",
                "verbose_name_plural": "address lists",
                "ordering": ["name"],
            },
        ),
    ]
