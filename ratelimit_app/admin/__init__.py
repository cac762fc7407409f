"""The admin pages, registered on Django's default site. `register` adds them to another site."""

from django.contrib import admin

from ratelimit_app import models
from ratelimit_app.admin.dashboard import DashboardAdmin
from ratelimit_app.admin.rules import RuleAdmin
from ratelimit_app.admin.tiers import TierAdmin
from ratelimit_app.features.history.pages import AlertAdmin, RecordAdmin
from ratelimit_app.features.lists.entry_page import AccessAdmin
from ratelimit_app.features.lists.override_page import OverrideAdmin
from ratelimit_app.features.usage.pages import UsageAdmin


def register(site: admin.AdminSite) -> None:
    site.register(models.AccessEntry, AccessAdmin)
    site.register(models.Dashboard, DashboardAdmin)
    site.register(models.Alert, AlertAdmin)
    site.register(models.Override, OverrideAdmin)
    site.register(models.Record, RecordAdmin)
    site.register(models.Rule, RuleAdmin)
    site.register(models.Tier, TierAdmin)
    site.register(models.Usage, UsageAdmin)


register(admin.site)
