"""What `django.setup()` does for pseudocron. It opens no store and starts no thread."""

from importlib import import_module

from django.apps import AppConfig
from django.core.checks import register
from django.utils.module_loading import autodiscover_modules

from pseudocron.cron import PseudoCron
from pseudocron.django import APP, checks, discovery, paths
from pseudocron.site.registry import registry


class PseudoCronConfig(AppConfig):
    name = APP
    label = "pseudocron"
    verbose_name = "Background jobs"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        # Not in `ready`, since an earlier app's models may import its tasks.
        registry.naming = discovery.DjangoNaming()

    def import_models(self) -> None:
        super().import_models()
        cron = PseudoCron()  # not in our `ready`, since an earlier app's `ready` may use it
        cron.runtime.login_path = paths.login_path()

    def ready(self) -> None:
        autodiscover_modules("tasks")
        if discovery.queues_mail():
            # Not at the first mail, or web workers would differ in their tasks, as during a deploy.
            import_module(f"{APP}.mail.delivery")
        register(checks.check_project, "pseudocron")
