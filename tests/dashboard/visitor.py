"""A visitor who follows the dashboard's own links and submits its own forms, without a browser."""

from html.parser import HTMLParser
from urllib.parse import urljoin

from flask import Flask
from werkzeug.datastructures import MultiDict
from werkzeug.test import Client

from pseudocron import PseudoCron


def flask_site(app=None, **settings):
    return PseudoCron(app or Flask(__name__), trigger="off", **settings)


def token(cron, purpose="sign-in", lifetime=60):
    return cron.runtime.signer.sign(purpose, lifetime)


class Page(HTMLParser):
    def __init__(self, url, response):
        super().__init__()
        self.url, self.status, self.headers, self.html = (
            url,
            response.status_code,
            response.headers,
            response.text,
        )
        self.tags, self.forms, self.links, self._words = [], [], {}, []
        self.feed(self.html)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.append((tag, attrs))
        if tag == "form":
            self.forms.append({"action": attrs["action"], "fields": [], "buttons": {}})
        elif tag == "input" and attrs.get("type") == "hidden":
            self.forms[-1]["fields"].append((attrs["name"], attrs["value"]))

    def handle_data(self, data):
        tag, attrs = self.tags[-1] if self.tags else ("", {})
        if tag != "style":
            self._words.append(data)
        if tag == "a":
            self.links.setdefault(data.strip(), attrs["href"])
        elif tag == "button":
            pair = [(attrs["name"], attrs["value"])] if "name" in attrs else []
            self.forms[-1]["buttons"].setdefault(attrs.get("aria-label", data.strip()), pair)

    @property
    def ticked(self):
        return [attrs["value"] for _, attrs in self.tags if "checked" in attrs]

    @property
    def job_ids(self):
        return [
            attrs["value"] for _, attrs in self.tags if attrs.get("type") == "checkbox" and "value" in attrs
        ]


class Visitor:
    def __init__(self, app, root="http://localhost/_pseudocron/", headers=None):
        self.client, self.root, self.headers = Client(app), root, headers or {}

    def open(self, path="", *, data=None, follow=True, headers=None):
        url = urljoin(self.root, path)
        method = "GET" if data is None else "POST"
        response = self.client.open(url, method=method, data=data, headers=self.headers | (headers or {}))
        with response:
            self.page = Page(url, response)
        return self.open(urljoin(url, response.location)) if follow and response.location else self.page

    def sign_in(self, cron, name=""):
        self.open(cron.dashboard_link().removeprefix("/_pseudocron/"))
        assert self.press("Sign in", name=name).status == 200
        return self

    def click(self, text):
        return self.open(urljoin(self.page.url, self.page.links[text]))

    def press(self, label, *, on=None, **fields):
        """`on` is a page that was opened earlier."""
        self.page = on or self.page
        form = next(form for form in self.page.forms if label in form["buttons"])
        data = MultiDict(form["fields"] + form["buttons"][label])
        data.update(fields)
        return self.open(urljoin(self.page.url, form["action"]), data=data)
