"""Idle and slow peers of a real SuperLink on loopback. It is forked, to inherit shorter limits."""

import os
import resource
import socket
import ssl
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Message

from benchmarks._consortium import wait_until
from benchmarks._forks import fork_superlink, warm_up
from benchmarks.crashes import enrol
from mmsub.deployment.documents import split_address
from mmsub.deployment.protocol import CHUNK_BYTES
from mmsub_client.connection import Unreachable
from mmsub_server.federation import content_of
from mmsub_server.flower_internals import KEY_HEADER, key_header
from mmsub_server.launcher import open_link
from mmsub_server.superlink import connections
from tests.deployment.test_superlink import ask, frames_of, node, reply_to

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    warm_up()
    return enrol(tmp_path_factory.mktemp("connections"))


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def start(parties, stack, monkeypatch):
    forking = SimpleNamespace(Popen=fork_superlink, DEVNULL=None)
    monkeypatch.setattr("mmsub_server.superlink.grid.subprocess", forking)

    def start_link():
        cards = parties.coordinator.agreement.sites
        grid = stack.enter_context(open_link(parties.coordinator, cards, parties.listen))
        assert grid._pipe.poll(120), "the SuperLink did not start"
        return grid

    return start_link


def dial(parties, stack):
    return stack.enter_context(socket.create_connection(split_address(parties.listen), 30))


def trusting(parties):
    return ssl.create_default_context(cadata=parties.coordinator.invitation.authority)


def is_closed(connection):
    connection.setblocking(False)
    with suppress(BlockingIOError, ssl.SSLWantReadError):
        with suppress(ConnectionError):
            return not connection.recv(1)
        return True
    return False


def echo(grid, fleet, size=10):
    frames = [os.urandom(size)]
    tickets = ask(grid, "A", [b"question"], size)
    fleet.send(Message(content_of(frames), reply_to=fleet.receive()))
    return frames_of(reply_to(grid, tickets)) == frames


def test_idle_connections_lock_no_hospital_out(parties, start, stack):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    grid = start()
    resource.prlimit(grid.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    with node(parties, "A") as early:
        idle = [dial(parties, stack) for _ in range(1100)]
        with node(parties, "A") as late:
            assert echo(grid, late)
        # Only a connection that has signed in takes an answer of this size.
        assert echo(grid, early, CHUNK_BYTES)
    assert sum(not is_closed(one) for one in idle) <= connections.MOST_STRANGERS + 3


def test_only_a_connection_that_signs_in_is_kept(parties, start, stack, monkeypatch):
    monkeypatch.setattr(connections, "SIGN_IN_SECONDS", 2)
    grid = start()
    with node(parties, "A") as fleet:
        silent = dial(parties, stack)
        slow = trusting(parties).wrap_socket(dial(parties, stack), server_hostname="127.0.0.1")
        stack.enter_context(slow).sendall(b"POST /v1/fleet/activate-node HTTP/1.1\r\n")
        wait_until(lambda: is_closed(silent) and is_closed(slow), 15)
        assert echo(grid, fleet, CHUNK_BYTES)


def test_naming_a_key_is_not_enough_to_send_much(parties, start, stack):
    start()
    key = key_header(parties.hospitals["A"].keys.node.public_key())
    with trusting(parties).wrap_socket(dial(parties, stack), server_hostname="127.0.0.1") as tls:
        headers = f"host: h\r\n{KEY_HEADER}: {key}\r\ncontent-length: {CHUNK_BYTES}\r\n\r\n"
        tls.sendall(f"POST /v1/fleet/push-object HTTP/1.1\r\n{headers}".encode())
        assert tls.recv(100).startswith(b"HTTP/1.1 401")


def test_a_large_answer_after_long_work_signs_in_again(parties, start, monkeypatch):
    grid = start()
    tickets, frames = ask(grid, "A", [b"question"], CHUNK_BYTES), [os.urandom(CHUNK_BYTES)]
    with node(parties, "A") as fleet, httpx.Client(verify=trusting(parties)) as fresh:
        message = fleet.receive()
        fresh.headers = fleet._client._client.headers
        fleet._client._client = fresh
        monkeypatch.setattr("mmsub_client.flower_internals.HOLD_SECONDS", 0)
        fleet.send(Message(content_of(frames), reply_to=message))
    assert frames_of(reply_to(grid, tickets)) == frames


def test_a_round_whose_reply_flower_dropped_is_offered_again(parties, start, monkeypatch):
    lifetime = "flwr.supercore.corestate.in_memory_corestate.OBJECT_PUSH_SESSION_TTL_SECONDS"
    monkeypatch.setattr(lifetime, 2)
    grid, frames = start(), [os.urandom(CHUNK_BYTES + 5)]
    tickets = ask(grid, "A", [b"question"], len(frames[0]))
    with pytest.raises(Unreachable, match="not stored"), node(parties, "A") as fleet:
        push = fleet._client.PushObject
        monkeypatch.setattr(fleet._client, "PushObject", lambda r: time.sleep(2.1) or push(r))
        fleet.send(Message(content_of(frames), reply_to=fleet.receive()))
    with node(parties, "A") as fleet:
        fleet.send(Message(content_of(frames), reply_to=fleet.receive()))
    assert frames_of(reply_to(grid, tickets)) == frames
