"""The admin pages of the lists."""

from django.contrib import admin

from ratelimit_app.features.lists.entry_page import AccessAdmin
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.features.lists.override_page import OverrideAdmin


def register(site: admin.AdminSite) -> None:
    site.register(AccessEntry, AccessAdmin)
    site.register(Override, OverrideAdmin)
