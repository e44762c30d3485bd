"""The dashboard behind Django's login."""

ADMIN = """
    for name in "admin", "auth", "contenttypes", "sessions", "messages":
        INSTALLED_APPS.append(f"django.contrib.{name}")
    MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
        "mysite.settings.Resolving",
    ]
    TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True, "OPTIONS": {
        "context_processors": ["django.contrib.auth.context_processors.auth"],
    }}]
    STATIC_URL = "/static/"

    class Resolving:
        def __init__(self, get_response):
            self.get_response = get_response

        def __call__(self, request):
            return self.get_response(request)

        def process_view(self, request, *_):
            from django.urls import resolve

            resolve(request.path_info)

    PSEUDOCRON = {"trigger": "off"}
"""


def test_superusers_and_holders_of_a_permission_come_in(site):
    site.configure(ADMIN)
    site.write(
        "mysite/urls.py",
        """
        from django.contrib import admin
        from django.urls import path

        urlpatterns = [path("admin/", admin.site.urls)]
        """,
    )
    site.script("""
        import io, re
        from django.contrib.auth.models import Permission, User
        from django.core.management import call_command
        from django.test import Client as DjangoClient
        from werkzeug.test import Client
        from mysite.wsgi import application
        from shop.tasks import ship

        call_command("migrate", run_syncdb=True, verbosity=0)
        call_command("makemigrations", check=True)
        call_command("dumpdata", all=True, stdout=io.StringIO())

        def visitor(name, permission=None, **flags):
            user = User.objects.create(username=name, **flags)
            user.user_permissions.set(Permission.objects.filter(codename=permission))
            (inner := DjangoClient()).force_login(user)
            (client := Client(application)).set_cookie("sessionid", inner.cookies["sessionid"].value)
            return client

        def cancels(client):
            job = ship.enqueue(1)
            page = client.get(f"/_pseudocron/job?id={job.id}")
            assert page.status_code == 200
            form = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', page.text), action="cancel")
            client.post(f"/_pseudocron/job?id={job.id}", data=form)
            return job.refresh().state == "cancelled"

        assert Client(application).get("/_pseudocron/jobs").location == "/admin/login/?next=/_pseudocron/jobs"

        staff = visitor("sam", is_staff=True)
        refusal = staff.get("/_pseudocron/")
        assert refusal.status_code == 403 and "sam" in refusal.text
        assert "pseudocron" not in staff.get("/admin/").text

        root = visitor("root", is_staff=True, is_superuser=True)
        assert cancels(root) and cancels(visitor("olga", "change_dashboard"))
        assert not cancels(visitor("rita", "view_dashboard"))

        assert 'href="/admin/pseudocron/dashboard/"' in root.get("/admin/").text
        mounted = root.get("/admin/pseudocron/dashboard/", base_url="http://localhost/shop")
        assert mounted.location == "/shop/_pseudocron/"

        User.objects.update(is_active=False)
        assert root.get("/_pseudocron/").status_code == 302
    """)
