"""The dashboard behind Django's login."""

from playwright.sync_api import expect

from tests.support.browser import chromium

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
        from django.test import Client as DjangoClient, override_settings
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
        assert not cancels(rita := visitor("rita", "view_dashboard"))
        assert "View only" in rita.get("/_pseudocron/").text
        assert "View only" not in root.get("/_pseudocron/").text
        assert '<a href="/">Back to the site' in rita.get("/_pseudocron/").text
        assert '<a href="/admin/">Back to the admin' in refusal.text

        def renews(client):
            cookies = client.get("/_pseudocron/").headers.getlist("Set-Cookie")
            return any(cookie.startswith("sessionid=") for cookie in cookies)

        assert not renews(rita)
        with override_settings(SESSION_SAVE_EVERY_REQUEST=True):
            assert renews(rita) and renews(staff)

        assert 'href="/admin/pseudocron/dashboard/"' in root.get("/admin/").text
        mounted = root.get("/admin/pseudocron/dashboard/", base_url="http://localhost/shop")
        assert mounted.location == "/shop/_pseudocron/"

        User.objects.update(is_active=False)
        assert root.get("/_pseudocron/").status_code == 302
    """)


def test_a_viewer_comes_and_goes_on_a_site_under_a_path(site):
    site.configure(ADMIN)
    site.configure("""
        SESSION_COOKIE_PATH, SESSION_SAVE_EVERY_REQUEST = "/links/", True
        PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
        TEMPLATES[0]["OPTIONS"]["context_processors"].append("django.template.context_processors.request")
    """)
    site.write(
        "mysite/urls.py",
        """
        from django.contrib import admin
        from django.urls import path

        urlpatterns = [path("links/admin/", admin.site.urls)]
        """,
    )
    site.script("""
        from django.contrib.auth.models import Permission, User
        from django.core.asgi import get_asgi_application
        from django.core.management import call_command
        from starlette.testclient import TestClient
        from werkzeug.test import Client
        from mysite.wsgi import application
        from pseudocron import PseudoCron

        call_command("migrate", verbosity=0)
        user = User.objects.create_user("rita", password="secret", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename="view_dashboard"))

        asgi = TestClient(PseudoCron(get_asgi_application()), follow_redirects=False)
        for client in Client(application), asgi:
            for path in "/_pseudocron/jobs", "/links/_pseudocron/jobs":
                login = client.get(path).headers["Location"]
                assert login == "/links/admin/login/?next=/links/_pseudocron/jobs"
            for path in "/other/_pseudocron/", "/links/a/_pseudocron/", "/links/_pseudocrons":
                assert client.get(path).status_code == 404
            assert "token" in client.get("/links/_pseudocron/ping").text
    """)
    links = f"{site.serve().url}/links"
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{links}/_pseudocron/")
        page.get_by_label("Username").fill("rita")
        page.get_by_label("Password").fill("secret")
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("banner")).to_contain_text("Signed in as rita View only")
        page.get_by_role("link", name="Back to the admin").click()
        page.get_by_role("link", name="Dashboard", exact=True).click()
        expect(page).to_have_url(f"{links}/_pseudocron/")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading")).to_have_text("You have signed out")
        page.get_by_role("link", name="Sign in again").click()
        expect(page.get_by_label("Password")).to_be_visible()
