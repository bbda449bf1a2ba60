"""One cohort, split into hospitals that each hold only their own patients."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Context, RecordDict

from mmsub._util.errors import MmsubError
from mmsub._util.memory import keeping_all_freed_memory
from mmsub.data.cohort import Cohort
from mmsub.federation.agreement import MAX_SITES, Agreement
from mmsub.federation.site import Site
from mmsub.jobs.train.prior import Prior
from mmsub.privacy.policy import Policy
from mmsub.study import Study
from mmsub_client.client_app import build_client_app
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import SiteStore
from mmsub_server.federation import Federation
from mmsub_server.server_app import build_server_app
from mmsub_simulation.grid import RUN_ID, LocalGrid

POOLED = "pooled"
# Flower keeps the lowest numbers for the SuperLink.
_FIRST_NODE = 100


def split_into_sites(cohort: Cohort) -> dict[str, Cohort]:
    """Without a site column there is one site, which is pooled training."""
    site_of = np.array([POOLED] * len(cohort) if cohort.sites is None else cohort.sites)
    names = np.unique(site_of).tolist()
    if len(names) > MAX_SITES:
        raise MmsubError(f"There are over {MAX_SITES} sites. Check site_column in the data file.")
    sites = {}
    for name in names:
        own = site_of == name
        held = [modality for modality, rows in cohort.rows.items() if own[rows].any()]
        sites[name] = cohort.select(own, held)
    return sites


def assumed_policy(study: Study) -> Policy:
    """One user holds every file of a simulation, so every consent is given."""
    return Policy(
        min_sites=1,
        min_patients=1,
        share_own_metrics=True,
        trust_coordinator=True,
        epsilon_budget=study.privacy.epsilon or 1,
        max_delta=study.privacy.delta,
        colluding_sites=study.privacy.colluding_sites,
    )


def open_gates(
    study: Study,
    cohort: Cohort,
    *,
    reused: Mapping[str, str] | None = None,
    prior: Prior | None = None,
    folder_of: Callable[[str], Path | None] = lambda site: None,
    job: str = "train",
) -> list[Gate]:
    """A gate for each hospital, with fresh keys and a throwaway ledger."""
    sites, policy = split_into_sites(cohort), assumed_policy(study)
    keys = {name: X25519PrivateKey.generate() for name in sites}
    cards = {
        name: policy.card(sites[name].inputs, mask_key=key.public_key().public_bytes_raw().hex())
        for name, key in keys.items()
    }
    agreement = Agreement(
        job=job,
        study=study,
        sites=cards,
        nonce=secrets.token_hex(16),
        reused=dict(reused or {}),
        prior=prior and prior.digest,
    )
    return [
        Gate(
            Site(name, study, own, folder=folder_of(name)),
            agreement,
            policy=policy,
            mask_key=keys[name],
            store=SiteStore(),
        )
        for name, own in sites.items()
    ]


def federate[Result](
    gates: list[Gate],
    work: Callable[[Federation], Result],
    *,
    on_round: Callable[[str], None] = lambda stage: None,
) -> Result:
    """Run the ServerApp, doing `work`, against one ClientApp node for each gate."""
    gate_of = dict(enumerate(gates, start=_FIRST_NODE))
    client_app = build_client_app(lambda context: gate_of[context.node_id], with_views=True)
    results = []
    server_app = build_server_app(
        gates[0].agreement, lambda federation: results.append(work(federation)), on_round=on_round
    )
    grid = LocalGrid(dict.fromkeys(gate_of, client_app))
    with keeping_all_freed_memory() if gates[0].site.study.uses_networks else nullcontext():
        server_app(grid, Context(RUN_ID, 0, {}, RecordDict(), {}))
        for gate in gates:
            gate.conclude()
    return results[0]
