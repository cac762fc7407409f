import django.core.validators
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
            name="Alert",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("blocks", "A rule blocks much"),
                            ("quota", "A quota runs low"),
                            ("redis_down", "Redis failed"),
                            ("redis_up", "Redis is back"),
                        ],
                        max_length=16,
                        verbose_name="kind",
                    ),
                ),
                ("text", models.CharField(max_length=500, verbose_name="text")),
                ("at", models.FloatField(db_index=True)),
                ("incident", models.CharField(max_length=150, null=True, unique=True)),
                ("until", models.FloatField()),
            ],
            options={
                "verbose_name": "alert",
                "verbose_name_plural": "alerts",
                "ordering": ["-at"],
                "default_permissions": (),
            },
        ),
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
                "verbose_name_plural": "allow and deny entries",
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
                ("rule", models.CharField(max_length=64, verbose_name="rule")),
                ("tier", models.CharField(max_length=64, verbose_name="tier")),
                ("route", models.CharField(max_length=200, verbose_name="route")),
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
                "permissions": [("reset_client", "Can reset a client’s counters and lockouts")],
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("ratelimit_app.count",),
        ),
        migrations.CreateModel(
            name="Override",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("who", models.CharField(editable=False, max_length=150, verbose_name="who")),
                ("clients", models.JSONField(editable=False)),
                (
                    "multiplier",
                    models.FloatField(
                        default=1,
                        help_text="From 0.01 to 10,000.",
                        validators=[
                            django.core.validators.MinValueValidator(0.01),
                            django.core.validators.MaxValueValidator(10000),
                        ],
                        verbose_name="multiply limits by",
                    ),
                ),
                ("tier", models.CharField(blank=True, max_length=64, verbose_name="treat as tier")),
                ("rules", models.JSONField(blank=True, default=list, verbose_name="on rules")),
                ("note", models.CharField(blank=True, max_length=200, verbose_name="note")),
                ("ends", models.DateTimeField(verbose_name="until")),
                (
                    "user",
                    models.ForeignKey(
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "override",
                "verbose_name_plural": "overrides",
                "ordering": ["-pk"],
            },
        ),
        migrations.CreateModel(
            name="Record",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("start", models.BigIntegerField()),
                ("span", models.IntegerField(default=0)),
                ("rule", models.CharField(max_length=64, verbose_name="rule")),
                ("tier", models.CharField(max_length=64, verbose_name="tier")),
                ("route", models.CharField(max_length=200, verbose_name="route")),
                (
                    "event",
                    models.CharField(
                        choices=[
                            ("blocked", "Blocked"),
                            ("would_block", "Would be blocked"),
                            ("locked_out", "Locked out"),
                            ("near", "Near a limit"),
                        ],
                        max_length=16,
                        verbose_name="event",
                    ),
                ),
                ("client", models.CharField(db_index=True, max_length=32)),
                ("who", models.CharField(max_length=150, verbose_name="client")),
                ("user", models.CharField(db_index=True, max_length=150)),
                ("username", models.CharField(max_length=150, verbose_name="username")),
                ("address", models.CharField(max_length=45, verbose_name="address")),
                ("network", models.CharField(db_index=True, max_length=45)),
                ("method", models.CharField(max_length=16, verbose_name="method")),
                ("count", models.BigIntegerField(verbose_name="times")),
                ("at", models.FloatField()),
                ("until", models.FloatField()),
                ("meters", models.JSONField()),
            ],
            options={
                "verbose_name": "block",
                "verbose_name_plural": "blocks",
                "ordering": ["-at"],
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["span", "start"], name="ratelimit_a_span_a384df_idx"),
                    models.Index(fields=["event", "at"], name="ratelimit_a_event_571238_idx"),
                ],
            },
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
            name="Change",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField(auto_now_add=True)),
                ("command", models.CharField(max_length=32)),
                ("text", models.TextField()),
                (
                    "rule",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="changes",
                        to="ratelimit_app.rule",
                    ),
                ),
            ],
            options={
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
