"""The admin's link to the dashboard."""

from typing import Any

from django.contrib import admin
from django.http import HttpResponseRedirect
from django.urls import path

from pseudocron.django.models import Dashboard
from pseudocron.django.paths import site_path
from pseudocron.web.loopback import PREFIX


class DashboardAdmin(admin.ModelAdmin):
    def get_urls(self) -> list[Any]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="pseudocron_dashboard_changelist")]

    def changelist_view(self, request: Any, extra_context: object = None) -> Any:
        return HttpResponseRedirect(f"{site_path()}{PREFIX}/")

    def has_add_permission(self, request: Any) -> bool:
        return False


admin.site.register(Dashboard, DashboardAdmin)
