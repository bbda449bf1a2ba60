"""The coordinator's page and a hospital's, in Chromium, with a site that is named like a tag."""

import socket
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks._consortium import Consortium, free_port
from benchmarks._synthetic import STUDY, write_hospitals
from mmsub._util.errors import MmsubError
from mmsub.deployment.check_in import Decision
from mmsub.deployment.page import serving_page
from mmsub.deployment.status import running
from mmsub_client.gate.store import read_ledger
from tests.deployment.test_lost_site import run
from tests.deployment.test_proposals import offer
from tests.report.test_in_a_browser import CUT_OFF, SCRIPT, page  # noqa: F401

SITES = ["North Hospital", "<script>", SCRIPT]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A training is finished, and a survey waits."""
    folder = tmp_path_factory.mktemp("pages")
    data = write_hospitals(folder, SITES, 80)
    parties = Consortium(folder, STUDY, data, overrides=None, policy={})
    run(parties, SITES)
    coordinator, hospital = parties.coordinator, parties.hospitals["<script>"]
    survey = coordinator.propose(job="survey", overrides={"name": SCRIPT})
    decisions = {"<script>": offer(hospital, survey), SITES[0]: Decision.APPROVED}
    coordinator.milestones(survey.fingerprint).record(decisions=decisions)
    parties.ports = {"coordinator": free_port(), "hospital": free_port()}
    with ExitStack() as stack:
        links = {"<script>": "connected"}, {"the coordinator": "connected"}
        for party, port, own in zip(
            (coordinator, hospital), parties.ports.values(), links, strict=True
        ):
            board = stack.enter_context(running(party.folder))
            board.post(stage="serving", links=own, note="DEMO-1-0001 has two labels.")
            stack.enter_context(serving_page(port, party.overview))
        yield parties


def get(port, path="/", method="GET", **headers):
    url = f"http://127.0.0.1:{port}{path}"
    return httpx.request(method, url, headers=headers, trust_env=False)


@pytest.mark.parametrize(
    ("party", "expected"),
    [
        ("coordinator", ["1 of 3", "North Hospital: approved", "<script>: waiting", "Accuracy"]),
        ("hospital", ["7.20 of 8 is spent", "mmsub client approve", "What has left", " kB"]),
    ],
)
def test_a_page_shows_text_as_text_and_fetches_nothing(page, served, party, expected):  # noqa: F811
    address, events = f"http://localhost:{served.ports[party]}/", []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: events.append(dialog.message))
    page.goto(address)
    text = page.inner_text("body")
    assert [part for part in (*expected, SCRIPT, "Past results") if part not in text] == []
    assert page.locator("script, form, button").count() == 0
    assert "DEMO" not in page.content()
    for width in (1200, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(CUT_OFF) == []
    assert set(events) == {address}


@pytest.mark.parametrize("party", ["coordinator", "hospital"])
def test_a_page_is_read_only_and_answers_only_to_its_own_names(served, party):
    port = served.ports[party]
    for host in (
        "example.org",
        f"example.org:{port}",
        "localhost.example.org",
        "localhost:1@x",
        "",
    ):
        assert {get(port, path, Host=host).status_code for path in ("/", "/metrics")} == {403}
    assert get(port, Host="LOCALHOST:8080").status_code == 200
    assert get(port, "/../policy.yaml").status_code == 404
    assert get(port, method="POST").status_code == 501
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    with pytest.raises(MmsubError, match="Choose another"), serving_page(port, dict):
        pass


def test_the_metrics_agree_with_the_ledger_and_the_coordinator(served):
    found = {
        (sample.name, *sample.labels.values()): sample.value
        for port in served.ports.values()
        for family in text_string_to_metric_families(get(port, "/metrics").text)
        for sample in family.samples
    }
    ledger = read_ledger(served.hospitals["<script>"].store_folder)
    assert found["mmsub_epsilon_spent",] == ledger.epsilon
    assert (found["mmsub_connected", "<script>"], found["mmsub_connected", SCRIPT]) == (1, 0)
    assert found["mmsub_jobs", "survey", "waiting"] == found["mmsub_jobs", "train", "finished"] == 1
    assert found["mmsub_sent_bytes_total",] > 0
