"""A read-only page and Prometheus metrics, on loopback."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import TCPServer, ThreadingMixIn
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.overview import Overview
from mmsub.deployment.status import CONNECTED
from mmsub.report.page import render

_LOOPBACK = "127.0.0.1"
_OWN_NAMES = (_LOOPBACK, "localhost", "[::1]")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def serving_page(port: int | None, overview: Callable[[], Overview]) -> Iterator[None]:
    """With no `port`, none is opened."""
    if port is None:
        yield
        return
    try:
        server = _Server(port, overview)
    except (OSError, OverflowError) as error:
        raise MmsubError(
            f"Cannot serve the page on port {port}: {error}. Choose another."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        log.info(
            "The page is at http://%s:%d/, and the metrics at /metrics.", *server.server_address
        )
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingMixIn, HTTPServer):
    daemon_threads = True
    # HTTPServer's own looks this machine's name up.
    server_bind = TCPServer.server_bind

    def __init__(self, port: int, overview: Callable[[], Overview]) -> None:
        super().__init__((_LOOPBACK, port), _Handler)
        self.overview = overview
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        overview = self.overview()
        jobs = GaugeMetricFamily("mmsub_jobs", "Jobs by kind and state.", labels=["job", "state"])
        for labels, count in Counter((job.job, job.state) for job in overview.jobs).items():
            jobs.add_metric(labels, count)
        links = GaugeMetricFamily("mmsub_connected", "1 if the party is there.", labels=["party"])
        for party, state in overview.links.items():
            links.add_metric([party], state == CONNECTED)
        yield from (jobs, links)
        if overview.round is not None:
            yield GaugeMetricFamily("mmsub_round", "The running job's round.", overview.round)
        if budget := overview.budget:
            yield GaugeMetricFamily("mmsub_epsilon_budget", "The policy's budget.", budget.limit)
            yield GaugeMetricFamily("mmsub_epsilon_spent", "The most for a patient.", budget.spent)
            sent = sum(job.bytes_sent for job in overview.jobs)
            yield CounterMetricFamily("mmsub_sent_bytes", "All answers that left the site.", sent)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        # A web page elsewhere can point a name of its own at loopback, and then read the answer.
        host = self.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":")
        if (name if port.isdecimal() else host) not in _OWN_NAMES:
            return self.send_error(HTTPStatus.FORBIDDEN, explain="Ask for localhost or 127.0.0.1")
        try:
            if self.path == "/":
                page = render("watch", overview=self.server.overview())
                self._send(page.encode(), "text/html; charset=utf-8")
            elif self.path == "/metrics":
                self._send(generate_latest(self.server.registry), CONTENT_TYPE_PLAIN_0_0_4)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)
        except MmsubError as error:
            log.error("%s", error)
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain="The log has the cause")

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """A page that refreshes itself would fill the log."""
