"""What our model pages have in common."""

from django.contrib import admin
from django.contrib.auth import get_user_model
from django.http import HttpRequest


class BaseAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    class Media:
        css = {"all": ["ratelimit_app/admin.css"]}

    def get_autocomplete_fields(self, request: HttpRequest) -> list[str]:
        """Users are searched for where the site allows it, and are otherwise typed by key."""
        user_model = get_user_model()
        if not self.admin_site.is_registered(user_model):
            return []
        users = self.admin_site.get_model_admin(user_model)
        can_search = users.search_fields and users.has_view_permission(request)
        return list(self.raw_id_fields) if can_search else []
