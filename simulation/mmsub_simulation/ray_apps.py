"""The apps that `flwr run` starts on Flower's Ray simulation."""

import hashlib
import time
from functools import lru_cache
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.serverapp import Grid, ServerApp

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs
from mmsub.data.loading import read_cohort
from mmsub.federation.agreement import Agreement
from mmsub.jobs.train.stages import OUTPUTS, train, write_results
from mmsub.study import load_study
from mmsub_client.client_app import build_client_app
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.ledger import Ledger
from mmsub_client.gate.store import Describe, SiteStore
from mmsub_server.server_app import build_server_app
from mmsub_simulation.hospitals import open_gates


class _NodeStore(SiteStore):
    """Any worker may get a node's next message, so its ledger travels in the node's state."""

    def __init__(self, state: RecordDict) -> None:
        super().__init__()
        self._state = state
        if kept := state.config_records.get("ledger"):
            self.ledger = Ledger.model_validate_json(str(kept["json"]))

    def record(self, describe: Describe) -> None:
        self._state["ledger"] = ConfigRecord({"json": self.ledger.model_dump_json()})


@lru_cache(maxsize=1)
def _gates(study_file: str, data: str, run: int) -> list[Gate]:
    """The same gates in every worker. Their keys are no secret: one user holds every file."""
    study = load_study(study_file)
    drafts = open_gates(study, read_cohort(study, data, for_training=True))
    keys, cards = {}, {}
    for name, card in drafts[0].agreement.sites.items():
        seed = hashlib.sha256(f"{run} {name}".encode()).digest()
        keys[name] = X25519PrivateKey.from_private_bytes(seed)
        public = keys[name].public_key().public_bytes_raw().hex()
        cards[name] = card.model_copy(update={"mask_key": public})
    agreement = Agreement(study=study, sites=cards, nonce=str(run))
    return [
        Gate(g.site, agreement, policy=g.policy, mask_key=keys[g.site.name], store=SiteStore())
        for g in drafts
    ]


def _gates_of(context: Context) -> list[Gate]:
    config = context.run_config
    return _gates(str(config["study"]), str(config["data"]), context.run_id)


def _gate_for(context: Context) -> Gate:
    gate = _gates_of(context)[int(context.node_config["partition-id"])]
    gate.store = _NodeStore(context.state)
    return gate


client = build_client_app(_gate_for)
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    out = Path(str(context.run_config["out"]))
    if not out.is_absolute():
        raise MmsubError("Give absolute paths: --run-config \"data='/...' out='/...'\".")
    check_outputs((out / name for name in OUTPUTS), overwrite=False)
    gates = _gates_of(context)
    # Flower registers all of its nodes at once, while this app starts.
    while not list(grid.get_node_ids()):
        time.sleep(1)
    time.sleep(1)
    if len(list(grid.get_node_ids())) != len(gates):
        raise MmsubError(f"Give each site a node: --federation-config num-supernodes={len(gates)}")
    app = build_server_app(gates[0].agreement, lambda fed: write_results(train(fed), out))
    app(grid, context)
    print(f"The results are in {out}.")
