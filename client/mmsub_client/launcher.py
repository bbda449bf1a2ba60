"""`mmsub client run` and `serve`: the same node, for one job or for good."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.documents import ID_LENGTH, results_folder
from mmsub.deployment.status import running
from mmsub.federation.agreement import Agreement
from mmsub.federation.site import Site
from mmsub_client.connection import Unreachable
from mmsub_client.folder import HospitalFolder
from mmsub_client.gate.store import DiskStore
from mmsub_client.node import Node
from mmsub_client.site_gate import conclude


def run_node(hospital: HospitalFolder) -> Path:
    """For the agreement that was approved last."""
    agreement, results = hospital.agreement, hospital.results
    fingerprint, ended = agreement.fingerprint, dict[str, Site | None]()

    def is_over() -> bool:
        return fingerprint in ended or fingerprint not in hospital.approved

    with running(hospital.folder, fingerprint) as board:
        node = Node(hospital, board, lambda over, site: ended.update({over.fingerprint: site}))
        with closing(node):
            if not hospital.end_mark.exists():
                node.open_gate(fingerprint)
            elif hospital.model or not agreement.gives_model:
                log.warning(
                    "The study that this site approved is over, so nothing was run. For a new one, "
                    "run `mmsub client approve` on its agreement."
                )
                ended[fingerprint] = None
            else:
                log.warning(
                    "The run is over, but %s has no whole model. Waiting for the coordinator's "
                    "`serve` or `run --deliver NAME` to send it again. That spends no privacy.",
                    results,
                )
                hospital.want(fingerprint)
            node.answer(until=is_over, outlasting=Unreachable)
        if fingerprint not in ended:
            raise MmsubError("The job was withdrawn or declined. Ask the coordinator for another.")
        conclude(hospital, agreement, ended[fingerprint])
        note = f"The results are in {results}."
        board.post(agreement=fingerprint, stage="finished", round=None, awaited=[], note=note)
    return results


def serve_node(hospital: HospitalFolder) -> None:
    def conclude_aside(agreement: Agreement, site: Site | None) -> None:
        """The node does not wait, so the coordinator cannot time its model on these patients."""
        try:
            if agreement.gives_model:
                arguments = [str(hospital.folder), agreement.fingerprint]
                subprocess.run([sys.executable, "-P", "-m", "mmsub_client.conclude", *arguments])
            else:
                conclude(hospital, agreement, site)
        except (MmsubError, OSError) as error:
            log.error("Could not write this site's own results: %s", error)
        results = results_folder(hospital.folder, agreement)
        where = f" The results are in {results}." if results.exists() else ""
        log.info("%s has ended.%s", agreement.fingerprint[:ID_LENGTH], where)

    hospital.profile  # noqa: B018  (before a lock file is made in a mistyped folder)
    with running(hospital.folder) as board, ThreadPoolExecutor(1) as aside:
        # A damaged ledger stops the service now, and not at its next job.
        DiskStore(hospital.store_folder).close()
        for fingerprint in hospital.approved - set(hospital.unfinished):
            agreement = hospital.approval(fingerprint).agreement
            results = results_folder(hospital.folder, agreement)
            if results.exists() and not (results / "report.html").exists():
                aside.submit(conclude_aside, agreement, None)
        board.post(stage="serving")
        node = Node(hospital, board, lambda *ended: aside.submit(conclude_aside, *ended))
        with closing(node):
            node.answer(until=lambda: False, outlasting=MmsubError)
