"""A small site, and the real servers that serve it."""

import http.client
import re
import socket
import struct
import subprocess
import sys
from contextlib import closing, suppress

from tests.support.needs import give_up, program
from tests.support.project import free_port
from tests.support.waiting import wait_for

LOOPBACK = "POST /_pseudocron/run"

WEB = """
import os, threading, time
from flask import Flask, request, send_file
from pseudocron import PseudoCron, add_task_to_queue, on

app = Flask(__name__)
cron = PseudoCron(app)

@on("my_execute_task_note")
def noted(args):
    note(args)

@on("my_execute_task_slow")
def slow(seconds):
    note("start")
    time.sleep(seconds)
    note("end")

@on("my_execute_task_gated")
def gated(args):
    note("start")
    while not os.path.exists("gate"):
        time.sleep(0.02)
    note("end")

@app.get("/")
def home():
    return "home"

@app.get("/pid")
def pid():
    return str(os.getpid())

@app.get("/add")
def add():
    return add_task_to_queue("note", request.args["text"]).id

@app.get("/file")
def file():
    return send_file(__file__)

@app.get("/threads")
def threads():
    return " ".join(thread.name for thread in threading.enumerate())
"""


def connect(address):
    if isinstance(address, tuple):
        return socket.create_connection(address, timeout=30)
    found = socket.socket(socket.AF_UNIX)
    found.settimeout(30)
    try:
        found.connect(address)
    except OSError:
        found.close()
        raise
    return found


def fetch(address, path="/", *, method="GET", headers=None, tls=None):
    """The status and text of one request, over TCP or a unix socket."""
    with closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = connect(address)
        if tls:
            connection.sock = tls.wrap_socket(connection.sock, server_hostname="localhost")
        connection.request(method, path, headers=headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def fetch_by_uwsgi_protocol(address, path="/"):
    """What nginx's uwsgi_pass sends."""
    variables = {
        "REQUEST_METHOD": "GET",
        "PATH_INFO": path,
        "REQUEST_URI": path,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
    }
    words = [word.encode() for pair in variables.items() for word in pair]
    packet = b"".join(struct.pack("<H", len(word)) + word for word in words)
    with connect(address) as link:
        link.sendall(struct.pack("<BHB", 0, len(packet), 0) + packet)
        reply = http.client.HTTPResponse(link)
        reply.begin()
        return reply.status, reply.read().decode()


def serve(project, command, *, address=None, environ=None):
    """Start a server, with `{port}` filled in, and wait until it listens. Makes no visit."""
    address = address or ("127.0.0.1", free_port())
    server = project.start(*(word.format(port=address[1]) for word in command), environ=environ)
    server.address = address

    def listening():
        assert server.poll() is None, server.output
        with suppress(OSError), connect(address):
            return True

    wait_for(listening)
    return server


def uwsgi(options):
    binary = program("uwsgi")
    if "threads" not in options:
        version = subprocess.check_output([binary, "--version"], text=True)
        if [int(number) for number in re.findall(r"\d+", version)[:3]] >= [2, 0, 27]:
            give_up("uWSGI runs without threads only before 2.0.27")
    return [binary, "--virtualenv", sys.prefix, "--module", "web:app", "--need-app", *options.split()]


def finished(queue, job):
    return wait_for(lambda: (found := queue.get_job(job.id)).state == "done" and found)
