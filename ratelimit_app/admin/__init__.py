"""The admin pages, registered on Django's default site. `register` adds them to another site."""

from django.contrib import admin

from ratelimit_app import features, models
from ratelimit_app.admin.dashboard import DashboardAdmin
from ratelimit_app.admin.rules import RuleAdmin
from ratelimit_app.admin.tiers import TierAdmin


def register(site: admin.AdminSite) -> None:
    site.register(models.Dashboard, DashboardAdmin)
    site.register(models.Rule, RuleAdmin)
    site.register(models.Tier, TierAdmin)
    for register_feature in features.functions("pages", "register"):
        register_feature(site)


register(admin.site)
