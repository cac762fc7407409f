from django.apps import AppConfig
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _


class RateLimitConfig(AppConfig):
    """The app's configuration. It registers the system checks and the signal receivers."""

    name = "ratelimit_app"
    verbose_name = _("Rate limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from ratelimit_app import checks  # noqa: F401
        from ratelimit_app.callers import tenant_rows
        from ratelimit_app.models import sqlite
        from ratelimit_app.process import edits, shutdown
        from ratelimit_app.rules import words

        words.translate_with(gettext)
        edits.watch()
        shutdown.watch()
        sqlite.watch()
        tenant_rows.watch()
