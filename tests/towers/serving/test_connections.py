"""Clients that stall, and a queue that is full."""

import contextlib
import json
import socket

import pytest

from tests.serving_kit import (
    PATIENCE,
    Client,
    ask,
    instances,
    server_thread,
    wait_until,
)
from tests.towers.serving.test_server import FILES, MODEL, PREDICT
from towers.serving import protocol

pytest.importorskip("uvicorn")


def stalled(url):
    """A request whose body never comes."""
    client = Client(url)
    client.connection.request("POST", PREDICT, headers={"Content-Length": "9"})
    return contextlib.closing(client)


def test_a_full_queue_gives_503_and_empties_when_clients_leave(url):
    with stalled(url), stalled(url):
        wait_until(lambda: "--max_queue" in ask(url, PREDICT, b"")[1]["error"])
        assert ask(url, PREDICT, instances(FILES[0]))[0] == 503
        assert ask(url, MODEL)[0] == 200
    wait_until(lambda: ask(url, PREDICT, instances(FILES[0]))[0] == 200)


def test_a_body_that_never_comes_gives_408(exports):
    with server_thread(exports, max_body_seconds=0.01) as url, stalled(url) as client:
        assert client.connection.getresponse().status == 408


HALF = b"GET /about HTTP/1.1\r\nHost: here\r\nMore: "


def is_closed_by_the_server(connection, trickle=b""):
    """Reads to the end. Whenever nothing comes, it sends `trickle`."""
    connection.settimeout(0.01)
    for _ in range(
        1000 if trickle else 100 * PATIENCE
    ):  # Too few for the limit on a header's size.
        try:
            connection.sendall(trickle)
            if not connection.recv(1 << 16):
                return True
        except TimeoutError:
            continue
        except ConnectionError:
            return True
    return False


@pytest.fixture(scope="module")
def impatient(exports):
    with server_thread(exports, max_header_seconds=0.2, max_body_seconds=0.2) as url:
        yield "127.0.0.1", int(url.rpartition(":")[2])


@pytest.mark.parametrize(
    ("sent", "trickle"),
    [
        (b"", b""),
        (HALF, b""),
        (HALF, b"a"),
        (HALF + b"a\r\n\r\n" + HALF, b"a"),
        (b"POST /nowhere HTTP/1.1\r\nHost: here\r\nContent-Length: 99999\r\n\r\n", b"a"),
    ],
    ids=["nothing", "half a header", "a trickle", "a second header", "a refused body"],
)
def test_a_connection_that_stalls_is_closed(impatient, sent, trickle):
    with socket.create_connection(impatient) as connection:
        connection.sendall(sent)
        assert is_closed_by_the_server(connection, trickle)


def test_the_time_for_a_header_is_not_spent_on_an_answer_or_a_pause(exports, monkeypatch):
    def outlast_a_header():
        with socket.create_connection(kept.connection.sock.getpeername()) as silent:
            assert is_closed_by_the_server(silent)

    with (
        server_thread(exports, max_header_seconds=0.5) as url,
        contextlib.closing(Client(url)) as kept,
    ):
        monkeypatch.setattr(protocol, "format_answer", lambda *_: outlast_a_header() or "late")
        assert kept.send(PREDICT, instances(FILES[0])) == (200, b"late")
        outlast_a_header()
        assert kept.send(MODEL)[0] == 200
        kept.connection.sock.sendall(HALF)
        assert is_closed_by_the_server(kept.connection.sock, b"a")


def test_a_client_that_stops_reading_does_not_keep_the_server_alive(exports, monkeypatch):
    monkeypatch.setattr(protocol, "format_answer", lambda *_: " " * 2**25)
    with contextlib.ExitStack() as stack, server_thread(exports, shutdown_seconds=1) as url:
        connection = stack.enter_context(contextlib.closing(Client(url))).connection
        connection.request("POST", PREDICT, json.dumps(instances(FILES[0])))
        answer = connection.getresponse()
    assert answer.status == 200  # Leaving the block has waited for the server's thread to end.
