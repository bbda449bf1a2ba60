"""A stock Flower SuperLink and SuperNodes on loopback, with TLS and node authentication."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks._consortium import Consortium, free_port, wait_until

APPS = Path(__file__).parents[1] / "flower"


def environment(home: Path) -> dict[str, str]:
    """Flower starts its other programs by bare name, and calls out unless told not to."""
    return {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }


def flwr(home: Path, *arguments: object) -> str:
    """Run the `flwr` command against the connection that `start_stock` wrote to `home`."""
    done = subprocess.run(
        ["flwr", *map(str, arguments)],
        env=os.environ | environment(home),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    if done.returncode:
        raise RuntimeError(done.stdout)
    return done.stdout


def wait_for_port(port: int) -> None:
    def listening() -> bool:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    wait_until(listening)


def start_stock(consortium: Consortium) -> Path:
    """Start them as docs/how-to/stock-flower.md does, and return the `FLWR_HOME` for `flwr`."""
    home, tls = consortium.folder / "flwr", consortium.coordinator.folder / "tls"
    address, authority = consortium.listen, tls / "authority.pem"
    host, port = address.split(":")
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "study"\n[superlink.study]\naddress = "{address}"\n'
        f'root-certificates = "{authority}"\n'
    )
    superlink = ["flower-superlink", "--host", host, "--port", port, "--enable-supernode-auth"]
    superlink += [f"--ssl-certfile={tls / 'certificate.pem'}", f"--ssl-keyfile={tls / 'key.pem'}"]
    consortium.spawn(
        "SuperLink", [*superlink, f"--ssl-ca-certfile={authority}"], **environment(home)
    )
    wait_for_port(int(port))
    for name, hospital in consortium.hospitals.items():
        keys = hospital.folder / "keys"
        flwr(home, "supernode", "register", keys / "node.pub")
        supernode = ["flower-supernode", f"--superlink={address}", f"--port={free_port()}"]
        supernode += [f"--root-certificates={authority}"]
        supernode += [f"--auth-supernode-private-key={keys / 'node.key'}"]
        supernode += [f"--node-config=hospital='{hospital.folder}'"]
        consortium.spawn(name, supernode, **environment(hospital.folder / "flwr"))
    return home
