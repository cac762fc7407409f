from django.contrib import admin
from rest_framework_api_key.admin import APIKeyModelAdmin

from project.shop.models import Organisation, OrganisationKey

admin.site.register(Organisation, list_display=["name", "plan"], filter_horizontal=["members"])
admin.site.register(OrganisationKey, APIKeyModelAdmin)
