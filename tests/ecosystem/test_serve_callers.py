"""Callers who leave, who never finish a request, or who do not read, over real sockets."""

import json
import socket
import threading
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse, IncompleteRead

import httpx
import numpy as np
import pytest
import uvicorn

from manifold_milvus import Euclidean, ManifoldClient, deadlines, serve
from manifold_milvus.serve import replies
from tests import faults
from tests.ecosystem.test_serve import wait_until_ready

PATIENCE = 30
SMALL = {"data": [[0, 0]]}
MANY_HITS = {"data": [[0, 0]] * 100, "limit": 200}
# About 12 MB, which is more than the buffers of a socket hold.
LONG_REPLY = {"data": [[0, 0]], "limit": 200, "output_fields": ["note"]}


def message(verb, body):
    text = json.dumps(body)
    return (
        f"POST /collections/c/{verb} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
    ).encode()


def eventually(condition):
    for _ in range(100 * PATIENCE):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never came to pass")


def reply_on(caller):
    reply = HTTPResponse(caller)
    reply.begin()
    return reply


class Service:
    def __init__(self, server, http, stack):
        self.http, self._state, self._stack = http, server.server_state, stack

    def call(self, sent=b""):
        caller = self._stack.enter_context(socket.socket())
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        caller.settimeout(PATIENCE)
        caller.connect(("127.0.0.1", self.http.base_url.port))
        eventually(lambda: self.holds(caller))
        caller.sendall(sent)
        return caller

    def holds(self, caller):
        return caller.getsockname() in [own.client for own in list(self._state.connections)]

    def wait_for_requests(self, count):
        eventually(lambda: len(self._state.tasks) == count)


@pytest.fixture
def service(lite_uri, monkeypatch, request):
    """``serve.run`` in a thread. Its timeout is too long to end anything, unless one is given."""
    with ManifoldClient(lite_uri) as client:
        client.create_collection("c", Euclidean(n=2))
        points = np.c_[np.arange(200.0), np.zeros(200)]
        client.insert("c", points, range(200), {"note": ["x" * 60_000] * 200})
    servers = []
    monkeypatch.setattr(
        uvicorn,
        "run",
        lambda app, **options: servers.append(uvicorn.Server(uvicorn.Config(app, **options))),
    )
    timeout = getattr(request, "param", 600)
    serve.run(lite_uri, access_log=False, allow_writes=True, client_options={"timeout": timeout})
    (server,) = servers
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        http = httpx.Client(
            base_url=url, trust_env=False, timeout=PATIENCE, headers={"Connection": "close"}
        )
        wait_until_ready(stack.enter_context(http))
        yield Service(server, http, stack)


class Gate:
    """Holds up the threads that pass it, and notes which of them may then go on."""

    def __init__(self):
        self.arrivals, self.outcomes, self.opened = [], [], threading.Event()

    def before(self, function):
        def held_up(*arguments, **options):
            self.arrivals.append(arguments)
            self.opened.wait(PATIENCE)
            try:
                deadlines.check()
            except TimeoutError:
                self.outcomes.append("stopped")
                raise
            self.outcomes.append("went on")
            return function(*arguments, **options)

        return held_up

    def wait_for(self, count):
        eventually(lambda: len(self.arrivals) == count)

    def open(self):
        self.opened.set()
        eventually(lambda: len(self.outcomes) >= len(self.arrivals))
        return self.outcomes


@pytest.fixture
def gate(service):
    yield (own := Gate())
    own.opened.set()


@pytest.fixture
def impatient(service, monkeypatch):
    monkeypatch.setattr("manifold_milvus.serve.connections._LOOK_SECONDS", 0.05)


@pytest.mark.parametrize(
    ("verb", "body"),
    [
        ("search", SMALL),
        ("search", MANY_HITS),
        ("search", {"ids": [1]}),
        ("rerank", SMALL | {"candidate_ids": [1, 2]}),
        ("get", {"ids": [1]}),
    ],
)
def test_a_read_stops_when_its_caller_leaves(service, gate, monkeypatch, verb, body):
    monkeypatch.setattr(ManifoldClient, verb, gate.before(getattr(ManifoldClient, verb)))
    caller = service.call(message(verb, body))
    gate.wait_for(1)
    caller.close()
    service.wait_for_requests(0)
    assert service.http.get("/health").status_code == 200
    assert gate.open() == ["stopped"]
    assert service.http.post(f"/collections/c/{verb}", json=body).status_code == 200


def test_large_searches_take_turns_and_those_of_leavers_never_start(service, gate, monkeypatch):
    monkeypatch.setattr(ManifoldClient, "search", gate.before(ManifoldClient.search))
    running = [service.call(message("search", MANY_HITS)) for _ in range(2)]
    gate.wait_for(2)
    waiting = [service.call(message("search", MANY_HITS)) for _ in range(5)]
    service.wait_for_requests(7)
    assert service.http.post("/collections/c/get", json={"ids": [1]}).status_code == 200
    for caller in waiting[1:]:
        caller.close()
    service.wait_for_requests(3)
    gate.open()
    for caller in (*running, waiting[0]):
        assert len(json.load(reply_on(caller))["results"]) == 100
    assert len(gate.arrivals) == 3


def test_a_joined_search_goes_on_for_the_caller_who_stays(service, gate, monkeypatch):
    monkeypatch.setattr(ManifoldClient, "search", gate.before(ManifoldClient.search))
    first = service.call(message("search", SMALL))
    gate.wait_for(1)
    leaver, stayer = (service.call(message("search", {"data": [[x, 0]]})) for x in (5, 9))
    service.wait_for_requests(3)
    service.http.get("/collections/c")  # by its end, both are in line
    first.close()
    gate.wait_for(2)
    leaver.close()
    service.wait_for_requests(1)
    assert sorted(gate.open()) == ["stopped", "went on"]
    assert len(gate.arrivals[1][2]) == 2
    assert json.load(reply_on(stayer))["results"][0][0]["id"] == 9


def test_a_write_that_has_begun_is_finished(service, gate):
    def hook(verb, send):
        return gate.before(send)() if verb in ("Insert", "Upsert") else send()

    with faults.intercepted(hook):
        caller = service.call(message("upsert", SMALL | {"ids": [777]}))
        gate.wait_for(1)
        caller.close()
        service.wait_for_requests(0)
        assert gate.open() == ["went on"]
    eventually(lambda: service.http.post("/collections/c/get", json={"ids": [777]}).json()["rows"])


def test_a_large_reply_is_encoded_aside_and_only_while_its_caller_waits(service, gate, monkeypatch):
    of = replies._Portable.of

    def held_up_at_the_top(portable, value, depth=0):
        is_answer = depth == 0 and "results" in value
        return (gate.before(of) if is_answer else of)(portable, value, depth)

    monkeypatch.setattr(replies._Portable, "of", held_up_at_the_top)
    caller = service.call(message("search", MANY_HITS))
    gate.wait_for(1)
    assert service.http.get("/health").status_code == 200
    caller.close()
    service.wait_for_requests(0)
    assert gate.open() == ["stopped"]


def test_encoding_heeds_the_deadline():
    with deadlines.within(-1), pytest.raises(TimeoutError):
        replies.reply({"rows": [{"id": 1}]})


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("service", [2], indirect=True)
@pytest.mark.parametrize(
    ("sent", "trickle"),
    [
        (b"", b""),
        (b"POST /collections/c/search HTTP/1.1\r\nHost: loc", b""),
        (b"POST /collections/c/search HTTP/1.1\r\nHost: loc", b"a"),
        (message("search", SMALL) + b"GET /health HTTP/1.1\r\nHost: loc", b"a"),
        (message("search", {"filter": " " * 10**5})[:200], b" "),
    ],
    ids=["silent", "half a header", "a trickling header", "a second header", "a trickling body"],
)
def test_a_request_that_is_never_finished_loses_its_connection(service, sent, trickle):
    caller = service.call(sent)

    def is_dropped():
        with suppress(ConnectionError):
            caller.sendall(trickle)
        return not service.holds(caller)

    eventually(is_dropped)
    assert service.http.get("/health").status_code == 200


def test_a_header_has_a_greatest_length(service, monkeypatch):
    monkeypatch.setattr("manifold_milvus.serve.connections._LOOK_SECONDS", 600)
    caller = service.call(b"GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: ")
    with pytest.raises(ConnectionError):
        caller.sendall(b"a" * 2**25)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("requests", [1, 3])
def test_a_reply_that_is_not_read_is_let_go(service, requests):
    caller = service.call(message("search", LONG_REPLY) * requests)
    eventually(lambda: not service.holds(caller))
    service.wait_for_requests(0)


@pytest.mark.usefixtures("impatient")
def test_neither_slow_work_nor_steady_reading_loses_the_connection(service, gate, monkeypatch):
    monkeypatch.setattr(ManifoldClient, "search", gate.before(ManifoldClient.search))
    caller = service.call(message("search", LONG_REPLY))
    gate.wait_for(1)
    silent = service.call()
    eventually(lambda: not service.holds(silent))
    gate.open()
    reply, parts = reply_on(caller), []
    while part := reply.read(2**19):
        parts.append(part)
        time.sleep(0.05)
    assert len(json.loads(b"".join(parts))["results"][0]) == 200


def test_unread_replies_have_a_greatest_size_together(service, monkeypatch):
    monkeypatch.setattr("manifold_milvus.serve.connections._LOOK_SECONDS", 600)
    monkeypatch.setattr("manifold_milvus.serve.limits.MOST_UNREAD_BYTES", 25 * 10**6)
    unread = [reply_on(service.call(message("search", LONG_REPLY))) for _ in range(5)]
    assert service.http.get("/health").status_code == 200
    with pytest.raises((IncompleteRead, ConnectionError)):
        unread[0].read()
    for reply in unread[-2:]:
        assert len(json.load(reply)["results"][0]) == 200
    for reply in unread:
        reply.close()
