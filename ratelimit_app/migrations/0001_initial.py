import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import ratelimit_app.models.rules


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Marker",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("value", models.CharField(max_length=64)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Rule",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.SlugField(max_length=64, unique=True, verbose_name="name")),
                ("paths", models.JSONField(blank=True, default=list, verbose_name="paths")),
                ("views", models.JSONField(blank=True, default=list, verbose_name="views")),
                ("scopes", models.JSONField(blank=True, default=list, verbose_name="DRF scopes")),
                (
                    "exclude",
                    models.JSONField(blank=True, default=list, verbose_name="except paths"),
                ),
                ("methods", models.JSONField(blank=True, default=list, verbose_name="methods")),
                (
                    "key",
                    models.JSONField(
                        default=ratelimit_app.models.rules._per_user, verbose_name="count per"
                    ),
                ),
                (
                    "mode",
                    models.CharField(
                        choices=[("enforce", "Enforce"), ("shadow", "Shadow"), ("off", "Off")],
                        default="enforce",
                        max_length=16,
                        verbose_name="mode",
                    ),
                ),
                ("cost", models.PositiveIntegerField(default=1, verbose_name="cost")),
                (
                    "count",
                    models.JSONField(
                        default=ratelimit_app.models.rules._requests, verbose_name="what counts"
                    ),
                ),
                ("lockout", models.JSONField(blank=True, default=list, verbose_name="lockout")),
                ("adaptive", models.BooleanField(default=False, verbose_name="adaptive")),
                (
                    "on_outage",
                    models.CharField(
                        choices=[
                            ("local", "Each process limits by itself"),
                            ("allow", "Allow everything"),
                            ("deny", "Refuse everything, with 503"),
                        ],
                        default="local",
                        max_length=16,
                        verbose_name="when Redis is down",
                    ),
                ),
            ],
            options={
                "verbose_name": "rule",
                "verbose_name_plural": "rules",
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="AccessEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[("deny", "Deny"), ("allow", "Allow")],
                        default="deny",
                        max_length=8,
                        verbose_name="action",
                    ),
                ),
                (
                    "network",
                    models.CharField(
                        blank=True, db_index=True, max_length=49, verbose_name="address or network"
                    ),
                ),
                ("note", models.CharField(blank=True, max_length=200, verbose_name="note")),
                ("ends", models.DateTimeField(blank=True, null=True, verbose_name="ends")),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                        verbose_name="user",
                    ),
                ),
            ],
            options={
                "verbose_name": "allow or deny entry",
                "verbose_name_plural": "allow and deny list",
                "ordering": ["-pk"],
            },
        ),
        migrations.CreateModel(
            name="Count",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.BigIntegerField()),
                ("span", models.IntegerField(default=0)),
                ("rule", models.CharField(max_length=64)),
                ("tier", models.CharField(max_length=64)),
                ("route", models.CharField(max_length=200)),
                ("allowed", models.BigIntegerField(default=0)),
                ("blocked", models.BigIntegerField(default=0)),
                ("would_block", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["span", "start"], name="ratelimit_a_span_f59003_idx"),
                    models.Index(fields=["rule", "start"], name="ratelimit_a_rule_824f16_idx"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Dashboard",
            fields=[],
            options={
                "verbose_name": "dashboard",
                "verbose_name_plural": "dashboard",
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("ratelimit_app.count",),
        ),
        migrations.CreateModel(
            name="Limit",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "tier",
                    models.CharField(blank=True, default="", max_length=64, verbose_name="tier"),
                ),
                (
                    "rate",
                    models.CharField(blank=True, default="", max_length=64, verbose_name="rate"),
                ),
                (
                    "algorithm",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("token_bucket", "Token bucket"),
                            ("fixed_window", "Fixed window"),
                            ("sliding_window", "Sliding window"),
                            ("sliding_log", "Sliding log"),
                            ("leaky_bucket", "Leaky bucket"),
                        ],
                        default="",
                        max_length=32,
                        verbose_name="algorithm",
                    ),
                ),
                (
                    "burst",
                    models.PositiveIntegerField(
                        blank=True, default=None, null=True, verbose_name="burst"
                    ),
                ),
                (
                    "concurrent",
                    models.PositiveIntegerField(
                        blank=True, default=None, null=True, verbose_name="or concurrent"
                    ),
                ),
                (
                    "rule",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="limits",
                        to="ratelimit_app.rule",
                    ),
                ),
            ],
            options={
                "verbose_name": "limit",
                "verbose_name_plural": "limits",
                "ordering": ["pk"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Tier",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.SlugField(max_length=64, unique=True, verbose_name="name")),
                ("rank", models.IntegerField(default=0, verbose_name="rank")),
                (
                    "groups",
                    models.ManyToManyField(
                        blank=True,
                        related_name="ratelimit_tiers",
                        to="auth.group",
                        verbose_name="groups",
                    ),
                ),
                (
                    "users",
                    models.ManyToManyField(
                        blank=True,
                        related_name="ratelimit_tiers",
                        to=settings.AUTH_USER_MODEL,
                        verbose_name="users",
                    ),
                ),
            ],
            options={
                "verbose_name": "tier",
                "verbose_name_plural": "tiers",
                "ordering": ["-rank", "name"],
            },
        ),
    ]
