import pytest
from flask import Flask, abort, g, redirect, request
from flask_login import LoginManager, UserMixin, current_user, login_required, login_user
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.wrappers import Response

from pseudocron import PseudoCron
from pseudocron.dashboard import DashboardUser
from pseudocron.dashboard.app import create_app
from tests.dashboard.visitor import Visitor, flask_site, token
from tests.support.proxy import Proxy
from tests.support.stores import throwaway

PAGES = ["", "jobs", "schedules", "review"]


@pytest.fixture
def guarded(sqlite_address):
    return lambda callback, app=None: flask_site(app, dashboard_auth=callback, **sqlite_address.settings)


def test_every_route_refuses_a_stranger_without_touching_the_store(shop, tmp_path):
    client, tried = Visitor(shop).client, set()
    for rule in create_app(shop.runtime).url_map.iter_rules():
        for method in rule.methods:
            response = client.open(rule.rule.replace("<path:filename>", "style.css"), method=method)
            assert response.status_code == (401 if rule.endpoint in ("health", "metrics") else 403), rule
            assert response.mimetype == ("text/html" if response.status_code == 403 else "text/plain")
            assert "Set-Cookie" not in response.headers
            tried.add((rule.endpoint, method))
    assert {("overview", "GET"), ("change-jobs", "POST"), ("static", "GET")} <= tried
    assert client.get("/_pseudocron/no/such/page").status_code == 403
    assert not (tmp_path / "store").exists()  # its first use would have created it


def test_a_link_signs_in_and_leaves_the_address_bar(shop):
    visitor = Visitor(shop)
    reply = visitor.open(f"sign-in?token={token(shop)}", data={}, follow=False)
    assert (reply.status, reply.headers["Location"]) == (303, "./")
    cookie = reply.headers["Set-Cookie"]
    assert all(part in cookie for part in ("HttpOnly", "SameSite=Lax", "Max-Age=43200"))
    assert "Secure" not in cookie
    assert "Everything is working" in visitor.open("/_pseudocron").text
    assert "signed out" in visitor.press("Sign out").text
    assert visitor.open().status == 403


def test_only_a_live_token_of_the_right_purpose_and_site_gets_in(shop, tmp_path):
    other = flask_site(store=f"sqlite:///{tmp_path}/other.db")
    wrong = [token(shop, "monitor"), token(shop, "ping"), "é", ""]
    for bad in [token(shop, lifetime=-5), token(other), *wrong]:
        assert Visitor(shop).open(f"sign-in?token={bad}").status == 403
    for bad in [token(shop, "session", -5), token(other, "session"), token(shop), *wrong]:
        visitor = Visitor(shop)
        visitor.client.set_cookie("pseudocron_session", bad)
        assert visitor.open().status == 403


def test_monitoring_takes_its_own_token_and_not_a_session(shop, admin):
    for path in ("health", "metrics"):
        assert admin.open(path).status == 401
        assert Visitor(shop).open(f"{path}?token={token(shop, 'monitor')}").status == 200


@pytest.mark.parametrize("by_link", [True, False])
def test_a_change_needs_this_browsers_form_token(guarded, by_link):
    cron = guarded(lambda: not by_link)
    job = cron.add_task_to_queue("mail")
    one, other = (Visitor(cron).sign_in(cron) if by_link else Visitor(cron) for _ in range(2))
    own, foreign = (dict(visitor.open("jobs").forms[-1]["fields"]) for visitor in (one, other))
    form = {"action": "cancel", "id": job.id}
    for fields in ({}, {"csrf": "é"}, foreign):
        assert one.open("jobs", data=form | fields).status == 403
    assert one.open("jobs", data=form | own, headers={"Sec-Fetch-Site": "same-site"}).status == 403
    one.open(f"jobs?action=cancel&id={job.id}&csrf={own['csrf']}")
    assert job.refresh().state == "waiting"
    one.open("jobs", data=form | own, headers={"Sec-Fetch-Site": "same-origin"})
    assert job.refresh().state == "cancelled"


def test_flask_login_decides(guarded):
    class User(UserMixin):
        def __init__(self, name):
            self.id = name

    app = Flask(__name__)
    app.secret_key = "test"
    logins = LoginManager(app)
    logins.user_loader(User)
    logins.login_view = "login"

    @app.get("/login")
    def login():
        return str("name" in request.args and login_user(User(request.args["name"])))

    visitor = Visitor(guarded(login_required(lambda: current_user.id == "admin"), app))
    assert visitor.open("jobs", follow=False).headers["Location"] == "/login?next=%2F_pseudocron%2Fjobs"
    visitor.open("/login?name=guest")
    assert visitor.open("jobs").status == 403
    visitor.open("/login?name=admin")
    assert visitor.open("jobs").status == 200
    assert "Sign out" not in visitor.page.text


async def refuses_later():
    return False


@pytest.mark.parametrize(
    ("callback", "status"),
    [
        (lambda: False, 403),
        (lambda: None, 403),
        (lambda: "Forbidden", 403),
        (object, 403),
        (lambda: 403, 403),
        (refuses_later, 403),
        (lambda: 1 / 0, 403),
        (lambda: abort(404), 404),
        (lambda: redirect("/login"), 302),
        (lambda: Response("Please log in"), 200),
        (lambda: ("Who is it?", 401, {"WWW-Authenticate": "Basic"}), 401),
    ],
)
def test_nothing_but_true_is_a_yes(guarded, callback, status):
    cron = guarded(callback)
    job = cron.add_task_to_queue("private_name")
    page = Visitor(cron).open("jobs", follow=False)
    assert page.status == status
    assert "private_name" not in page.html
    assert job.id in Visitor(cron).sign_in(cron).open("jobs").html  # a link works whatever the callback says


def test_a_boolean_column_that_holds_one_is_a_yes(guarded):
    assert [Visitor(guarded(lambda flag=flag: flag)).open().status for flag in (0, 1)] == [403, 200]


def test_a_faulty_callback_is_logged(guarded, caplog):
    Visitor(guarded(lambda: 1 / 0)).open()
    Visitor(guarded(lambda: "yes")).open()
    assert "ZeroDivisionError" in caplog.text
    assert "returned a str" in caplog.text


def test_the_hosts_hooks_run_around_the_callback(guarded):
    app, ended = Flask(__name__), []
    app.add_url_rule("/<path:anything>", "catch_all", lambda anything: "host", methods=["GET", "POST"])
    app.teardown_request(ended.append)

    @app.before_request
    def load_user():
        g.user = request.form.get("user") or request.headers.get("User")
        return ("Closed for repairs", 503) if g.user == "early" or request.endpoint else None

    cron = guarded(lambda: g.user in ("admin", "early"), app)
    assert Visitor(cron).open().status == 403
    assert Visitor(cron, headers={"User": "early"}).open().text == "Closed for repairs"
    assert ended == [None, None]
    job, visitor = cron.add_task_to_queue("mail"), Visitor(cron, headers={"User": "admin"})
    visitor.open(f"job?id={job.id}")
    assert "1 job cancelled" in visitor.press("Cancel").text  # the hook has not used up the form


def test_a_host_that_is_not_flask(sqlite_address):
    def is_admin():
        return request.environ.get("HTTP_USER") == "admin"

    cron = PseudoCron(Response("host"), trigger="off", dashboard_auth=is_admin, **sqlite_address.settings)
    assert Visitor(cron).open().status == 403
    for visitor in (Visitor(cron, headers={"User": "admin"}), Visitor(cron).sign_in(cron)):
        assert [visitor.open(path).status for path in PAGES] == [200] * 4


def test_under_a_mount_prefix(shop):
    job = shop.add_task_to_queue("mail")
    mounted = DispatcherMiddleware(Response(status=404), {"/shop": shop})
    visitor = Visitor(mounted, "http://localhost/shop/_pseudocron/").sign_in(shop)
    visitor.open("/shop/_pseudocron")
    visitor.click("Jobs")
    visitor.click("mail")
    assert visitor.press("Cancel").url == f"http://localhost/shop/_pseudocron/job?id={job.id}"
    assert job.refresh().state == "cancelled"
    assert visitor.open("no/such/page").status == 404
    assert visitor.click("Go to the overview").url == visitor.root


@pytest.mark.parametrize("side", ["inside", "outside", "inside a wrapper"])
def test_the_callback_sees_through_proxy_fix_on_either_side(sqlite_address, side):
    def from_the_office():
        return (request.remote_addr, request.host_url) == ("192.0.2.7", "https://shop.example/")

    app = Flask(__name__)
    settings = {"trigger": "off", "dashboard_auth": from_the_office, **sqlite_address.settings}
    if side == "inside":
        app.wsgi_app = ProxyFix(app.wsgi_app, x_host=1)
    cron = PseudoCron(ProxyFix(app, x_host=1) if side == "inside a wrapper" else app, **settings)
    if side == "outside":
        app.wsgi_app = ProxyFix(app.wsgi_app, x_host=1)
    proxied = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "shop.example"}
    assert Visitor(cron, headers=proxied | {"X-Forwarded-For": "192.0.2.7"}).open().status == 200
    stranger = Visitor(cron, headers=proxied | {"X-Forwarded-For": "192.0.2.7, 192.0.2.8"})
    assert stranger.open().status == 403
    signed_in = stranger.open(f"sign-in?token={token(cron)}", data={}, follow=False)
    assert "Secure" in signed_in.headers["Set-Cookie"]


def test_a_store_that_is_down_gets_a_page_that_says_so(tmp_path):
    with throwaway("redis", tmp_path) as address, Proxy(address.url) as proxy:
        cron = flask_site(store=proxy.url, namespace=address.namespace)
        visitor = Visitor(cron).sign_in(cron)
        fresh = flask_site(store=proxy.url, namespace=address.namespace)
        proxy.cut()
        for path in PAGES:
            assert visitor.open(path).status == 503
            assert "The store is not answering" in visitor.page.text
        assert Visitor(cron).open().status == 403
        stranger = Visitor(fresh).open(f"sign-in?token={token(cron)}")
        assert stranger.text == "The store is not answering · pseudocron The store is not answering"
        user = DashboardUser("ada", allowed=True, sign_out=print)
        unstarted = flask_site(store=proxy.url, namespace=address.namespace, dashboard_auth=lambda: user)
        assert Visitor(unstarted).open().status == 503
        proxy.restore()
        assert visitor.click("Try again").status == 200


def test_an_after_request_hook_that_raises_locks_nobody_out(guarded, caplog):
    app = Flask(__name__)
    app.after_request(lambda response: request.endpoint.upper() and response)
    assert Visitor(guarded(lambda: True, app)).open().status == 200
    assert "after_request" in caplog.text
