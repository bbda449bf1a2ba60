"""The contract with Flower's internals: a real SuperLink and real clients, over TLS on loopback."""

import gc
import os
import ssl
import tracemalloc
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from typer.testing import CliRunner

from benchmarks._consortium import Consortium, free_port, wait_until
from benchmarks._relay import Relay
from mmsub._util.errors import MmsubError
from mmsub._version import PROTOCOL
from mmsub.cli import build_app
from mmsub.deployment.protocol import CHUNK_BYTES, MAX_REQUEST_BYTES, as_object, join, split
from mmsub_client import client_app
from mmsub_client.connection import Unreachable, WrongCertificate, connect
from mmsub_server import federation
from mmsub_server.certificates import make_certificate
from mmsub_server.federation import OVERSIZED, content_of
from mmsub_server.flower_internals import KEY_HEADER, key_header
from mmsub_server.launcher import open_link


@pytest.fixture(scope="module")
def parties(tmp_path_factory, study, sites):
    """A and B are enrolled, and C's key is revoked."""
    consortium = Consortium(tmp_path_factory.mktemp("link"), study, sites)
    consortium.coordinator.revoke("C")
    return consortium


@pytest.fixture(scope="module")
def grid(parties):
    cards = parties.coordinator.propose().sites
    with open_link(parties.coordinator, cards, parties.listen) as link:
        assert link._pipe.poll(120), "the SuperLink did not start"
        yield link


@pytest.fixture
def https(parties, grid):
    context = ssl.create_default_context(cadata=parties.coordinator.invitation.authority)
    key = {KEY_HEADER: key_header(parties.hospitals["A"].keys.node.public_key())}
    with httpx.Client(base_url=f"https://{parties.listen}", verify=context, headers=key) as client:
        yield client


def node(parties, name):
    return connect(parties.coordinator.invitation, parties.hospitals[name].keys.node)


def ask(grid, name, frames, answer_bytes=0):
    content = content_of(frames, answer_bytes=answer_bytes)
    return list(grid.push_messages([Message(content, grid.nodes[name], "query")]))


def reply_to(grid, tickets):
    replies = []
    wait_until(lambda: replies.extend(grid.pull_messages(tickets)) or replies)
    return replies[0]


def frames_of(message):
    return [array.data for array in message.content.array_records["frames"].values()]


@pytest.mark.parametrize(
    "frames",
    [[b"small", b""], [os.urandom(2 * CHUNK_BYTES + 5), b"x"], [bytes(4 * CHUNK_BYTES)]],
    ids=["inline", "chunks", "equal chunks"],
)
def test_a_message_goes_there_and_back(parties, grid, frames):
    tickets = ask(grid, "A", frames, sum(map(len, frames)))
    with node(parties, "A") as fleet:
        message = fleet.receive()
        assert frames_of(message) == frames
        fleet.send(Message(content_of(frames[::-1]), reply_to=message))
    reply = reply_to(grid, tickets)
    assert frames_of(reply) == frames[::-1]
    assert reply.metadata.src_node_id == grid.nodes["A"]


def test_a_large_message_is_freed_without_the_garbage_collector(parties, grid):
    def echo(fleet):
        tickets = ask(grid, "A", [bytes(2 * CHUNK_BYTES)], 2 * CHUNK_BYTES)
        message = fleet.receive()
        fleet.send(Message(content_of(client_app.frames_of(message)), reply_to=message))
        return len(federation.frames_of(reply_to(grid, tickets).content)[0])

    with node(parties, "A") as fleet, ExitStack() as undo:
        undo.callback(gc.enable)
        undo.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        assert echo(fleet) == 2 * CHUNK_BYTES
        kept, _ = tracemalloc.get_traced_memory()
    assert kept < CHUNK_BYTES


def test_an_error_comes_back_as_its_code_alone(parties, grid):
    tickets = ask(grid, "A", [b"question"])
    with node(parties, "A") as fleet:
        fleet.send(Message(Error(104, "some text"), reply_to=fleet.receive()))
    error = reply_to(grid, tickets).error
    assert (error.code, error.reason) == (104, None)


def test_a_chunk_is_an_object_as_flower_makes_it():
    assert as_object([b"ab", b"\0c"]) == ArrayChunk(memoryview(b"ab\0c")).deflate()


def test_a_message_of_another_length_than_it_says_is_refused():
    whole = b"".join(*split([b"one", b"", b"three"]))
    assert join([whole[:9], whole[9:]]) == [b"one", b"", b"three"]
    for spoiled in (b"", whole[:-1], whole[:6], whole + b"x", b"\xff" * 4 + whole[4:]):
        with pytest.raises(ValueError, match="a message"):
            join([spoiled])


def test_a_node_that_died_in_mid_reply_gets_the_message_again(parties, grid, monkeypatch):
    frames = [os.urandom(2 * CHUNK_BYTES)]
    tickets = ask(grid, "A", [b"question"], len(frames[0]))
    with pytest.raises(ZeroDivisionError), node(parties, "A") as fleet:
        monkeypatch.setattr(fleet._client, "PushObject", lambda request: 1 / 0)
        fleet.send(Message(content_of(frames), reply_to=fleet.receive()))
    with node(parties, "A") as fleet:
        message = fleet.receive()
        fleet.send(Message(content_of(frames), reply_to=message))
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            fleet.send(Message(content_of([b"again"]), reply_to=message))
    assert frames_of(reply_to(grid, tickets)) == frames


def test_a_node_fetches_no_more_of_a_message_than_its_jobs_need(parties, grid):
    tickets = ask(grid, "A", [bytes(2 * CHUNK_BYTES)], 10)
    with pytest.raises(Unreachable, match="larger than any job"), node(parties, "A") as fleet:
        fleet.receive(lambda size: size <= CHUNK_BYTES)
    with node(parties, "A") as fleet:
        fleet.send(Message(content_of([b"taken"]), reply_to=fleet.receive()))
    assert frames_of(reply_to(grid, tickets)) == [b"taken"]


def test_an_oversized_answer_is_refused_before_it_is_sent(parties, grid, monkeypatch):
    tickets = ask(grid, "A", [b"question"], 1000)
    with pytest.raises(Unreachable, match="413"), node(parties, "A") as fleet:
        monkeypatch.delattr(type(fleet._client), "PushObject")
        fleet.send(Message(content_of([bytes(3 * CHUNK_BYTES)]), reply_to=fleet.receive()))
    assert reply_to(grid, tickets).error.code == OVERSIZED


def test_a_node_cannot_answer_for_another(parties, grid):
    tickets = ask(grid, "A", [b"question"])
    with node(parties, "A") as right, node(parties, "B") as wrong:
        message = right.receive()
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            wrong.send(Message(content_of([b"B"]), reply_to=message))
        right.send(Message(content_of([b"A"]), reply_to=message))
    assert frames_of(reply_to(grid, tickets)) == [b"A"]


@pytest.mark.parametrize("end", ["_src_node_id", "_dst_node_id"])
def test_a_reply_cannot_name_another_node(parties, grid, end):
    tickets = ask(grid, "A", [b"question"])
    with pytest.raises(Unreachable, match="400"), node(parties, "A") as fleet:
        reply = Message(content_of([b"A"]), reply_to=fleet.receive())
        assert end in vars(reply.metadata)
        vars(reply.metadata)[end] = grid.nodes["B"]
        fleet.send(reply)
    assert not reply_to(grid, tickets).content


def test_an_unenrolled_key_and_a_revoked_key_are_refused(parties, grid):
    for key in (ec.generate_private_key(ec.SECP384R1()), parties.hospitals["C"].keys.node):
        with pytest.raises(MmsubError, match="refuses this site's key"):
            connect(parties.coordinator.invitation, key).__enter__()
    with pytest.raises(MmsubError, match="refuses this site's key"):
        parties.hospitals["C"].run()


def test_an_enrolled_public_key_is_not_enough(https):
    headers = {"content-type": "application/protobuf"}
    for call in ("activate-node", "pull-messages", "push-messages", "pull-object", "push-object"):
        assert https.post(f"/v1/fleet/{call}", content=b"", headers=headers).status_code == 401


def test_a_wrong_authority_is_refused(parties, grid, tmp_path):
    other = make_certificate("127.0.0.1", tmp_path / "certificate", tmp_path / "key")
    invitation = parties.coordinator.invitation.model_copy(update={"authority": other})
    with pytest.raises(WrongCertificate):
        connect(invitation, parties.hospitals["A"].keys.node).__enter__()


def test_the_port_serves_the_fleet_api_and_nothing_else(https):
    others = [path for _, path in PROTOBUF_REQUEST_TYPES if not path.startswith("/v1/fleet/")]
    assert "/v1/control/start-run" in others
    for path in (*others, "/v1/fleet/register-node", "/v1/fleet/get-fab", "/docs", "/health"):
        assert https.post(path, content=b"").status_code == 404
    assert https.get("/openapi.json").status_code == 404


def test_a_request_over_the_limit_is_refused(https):
    with pytest.raises((httpx.HTTPStatusError, httpx.WriteError, httpx.ReadError)) as refusal:
        https.post("/v1/fleet/push-object", content=bytes(MAX_REQUEST_BYTES + 1)).raise_for_status()
    # The connection may close while the body is still being written.
    assert not hasattr(refusal.value, "response") or refusal.value.response.status_code == 413


def outcomes(hospital):
    return {finding.check: finding for finding in hospital.doctor() if finding.outcome == "FAILED"}


def test_the_doctor_names_what_is_wrong(parties, grid, monkeypatch):
    hospital = parties.hospitals["A"]
    assert {finding.outcome for finding in hospital.doctor()} == {"ok"}
    for name, exit_code in (("A", 0), ("C", 1)):
        words = ["client", "doctor", f"--folder={parties.hospitals[name].folder}"]
        assert CliRunner().invoke(build_app(), words, catch_exceptions=False).exit_code == exit_code
    assert list(outcomes(parties.hospitals["C"])) == ["enrolment"]
    with monkeypatch.context() as patch:
        patch.delenv("no_proxy", raising=False)
        patch.delenv("NO_PROXY", raising=False)
        with Relay(parties.listen, proxy=True) as proxy:
            patch.setenv("HTTPS_PROXY", f"http://user:secret@{proxy.address}")
            assert not outcomes(hospital)
            assert proxy.requested == [parties.listen]
        patch.setenv("HTTPS_PROXY", f"http://user:secret@127.0.0.1:{free_port()}")
        assert "secret" not in outcomes(hospital)["proxy"].text

    ahead = datetime.now(UTC) + timedelta(minutes=10)
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", lambda: ahead)
    assert "set-ntp" in outcomes(hospital)["clock"].text


@pytest.mark.parametrize(("step", "older"), [(-1, "The site"), (1, "The coordinator")])
def test_both_ends_learn_which_must_upgrade(parties, grid, monkeypatch, step, older):
    monkeypatch.setattr("mmsub_client.connection.PROTOCOL", PROTOCOL + step)
    assert outcomes(parties.hospitals["B"])["protocol"].text.startswith(older)
    wait_until(lambda: grid.next_reply(0.01) or grid.links["B"].startswith(older))


def test_a_port_in_use_is_named(parties, grid):
    with pytest.raises(MmsubError, match="Cannot listen on port"):
        open_link(parties.coordinator, {}, parties.listen)
