"""Each party in a network namespace of its own. None of them has a way off this machine."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks._consortium import COORDINATOR, Consortium, all_have, wait_until

HUB, SERVER, PORT, PROXY_PORT = "10.77.0.1", "10.77.0.2", 9443, 3128
ADDRESSES = {COORDINATOR: SERVER, "A": "10.77.0.11", "B": "10.77.0.12", "C": "10.77.0.13"}
# All that each party has reason to send. C may only use the proxy.
EXPECTED = {
    COORDINATOR: f"tcp sport {PORT}",
    "A": f"ip daddr {SERVER} tcp dport {PORT}",
    "B": f"ip daddr {SERVER} tcp dport {PORT}",
    "C": f"ip daddr {HUB} tcp dport {PROXY_PORT}",
}
RULES = """
table inet watch {{
    counter other {{}}
    chain input {{
        type filter hook input priority 0; policy drop
        ct state established accept
        {inbound}
    }}
    chain output {{
        type filter hook output priority 0; policy accept
        {expected} accept
        icmpv6 type {{ mld2-listener-report, nd-router-solicit, nd-neighbor-solicit }} accept
        counter name other
    }}
}}
"""
PROXY = f"""
import threading
from benchmarks._relay import Relay
Relay("{SERVER}:{PORT}", proxy=True, listen=("{HUB}", {PROXY_PORT}))
threading.Event().wait()
"""


def ip(*arguments, **options):
    return subprocess.check_output(["ip", *" ".join(arguments).split()], text=True, **options)


@pytest.fixture
def spaces():
    """Namespaces on one bridge. Their default routes end at the hub, which has no other link."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    names = {party: f"mmsub-{secrets.token_hex(4)}" for party in ("hub", *ADDRESSES)}
    made = [name for name in names.values() if not subprocess.call(["ip", "netns", "add", name])]
    try:
        if len(made) < len(names):
            pytest.skip("needs the right to make network namespaces")
        hub = f"-n {names['hub']}"
        for command in (
            "link add lan type bridge",
            f"addr add {HUB}/24 dev lan",
            "link set lan up",
        ):
            ip(hub, command)
        for number, (party, address) in enumerate(ADDRESSES.items()):
            ip(hub, f"link add port{number} type veth peer name eth0 netns {names[party]}")
            ip(hub, f"link set port{number} master lan up")
            for command in (
                f"addr add {address}/24 dev eth0",
                f"addr add fd77::{number + 2}/64 dev eth0 nodad",
                "link set eth0 up",
                "link set lo up",
                f"route add default via {HUB}",
                "-6 route add default via fd77::1",
            ):
                ip(f"-n {names[party]}", command)
            inbound = f"tcp dport {PORT} accept" if party == COORDINATOR else ""
            rules = RULES.format(inbound=inbound, expected=EXPECTED[party])
            ip(f"netns exec {names[party]} nft -f -", input=rules)
        yield names
    finally:
        for name in made:
            ip("netns delete", name)


def other_packets(space):
    listing = json.loads(ip(f"netns exec {space} nft -j list counter inet watch other"))
    return listing["nftables"][1]["counter"]["packets"]


def listening_ports(space):
    return [line.split()[4] for line in ip(f"netns exec {space} ss -Hlntu").splitlines()]


def test_hospitals_behind_firewalls_and_a_proxy(spaces, tmp_path, study, sites, simulated):
    inside = {party: ["ip", "netns", "exec", name] for party, name in spaces.items()}
    address = f"{SERVER}:{PORT}"
    proxy = subprocess.Popen(
        [*inside["hub"], sys.executable, "-c", PROXY], cwd=Path(__file__).parents[2]
    )
    try:
        with Consortium(tmp_path, study, sites, listen=address) as consortium:
            for party in ADDRESSES:
                through = {"HTTPS_PROXY": f"http://{HUB}:{PROXY_PORT}"} if party == "C" else {}
                consortium.start(party, prefix=inside[party], **through)
            wait_until(lambda: consortium.coordinator.status().round is not None)
            listening = {party: listening_ports(spaces[party]) for party in ADDRESSES}
            assert all_have(consortium, consortium.finish(), simulated)
    finally:
        proxy.kill()
        proxy.wait()
    assert listening == {COORDINATOR: [address], "A": [], "B": [], "C": []}
    assert {party: other_packets(spaces[party]) for party in ADDRESSES} == dict.fromkeys(
        ADDRESSES, 0
    )

    # The controls: a connection to a hospital is dropped, and a stray packet is counted.
    knock = f"import socket; socket.create_connection(('{ADDRESSES['A']}', 22), timeout=0.5)"
    knocked = subprocess.run([*inside["B"], sys.executable, "-c", knock], capture_output=True)
    assert b"timed out" in knocked.stderr
    assert other_packets(spaces["B"]) > 0
