"""What `commands` times: each command, its Python function, and what its floor must do."""

from typing import NamedTuple


class Case(NamedTuple):
    """It runs beside `in`, which the function of `_inputs` that `inputs` names has filled.

    Attributes:
        libraries: What the floor imports.
        reads: What the floor reads.
        until: For a command that waits on the network, the words that end its start-up.
        listens: Whether its start-up ends when it answers on its port.
        beside: A server that it needs.
    """

    command: str
    function: str = ""
    inputs: str = ""
    libraries: str = "typer"
    reads: str = ""
    until: str = ""
    listens: bool = False
    beside: str = ""


_SETTINGS = "typer pydantic.main yaml"
_ARRAYS = f"{_SETTINGS} numpy"
_FRAMES = f"{_ARRAYS} pandas"
_FLOWER = "flwr.app"
_RECORDS = "in/labels.csv in/clinical.csv"
_TABLES = f"{_RECORDS} in/cnv.txt.gz"
_STUDY, _MODEL = "in/study.yaml --data in/data.yaml", "in/model --data in/data.yaml"
_FROM_FRAMES = """import pandas as pd
tables = {"clinical": pd.read_csv("in/clinical.csv"), "cnv": pd.read_parquet("in/cnv.parquet")}
mmsub.predict("in/model", {"modalities": tables})"""
_FIT = """X, y = mmsub.read_features("in/study.yaml", "in/data.yaml")
mmsub.SubtypeClassifier("in/study.yaml").fit(X, y)"""


def _on_cohort(command: str, function: str, libraries: str = _FRAMES) -> Case:
    return Case(command, function, "cohort", f"{libraries} h5py", f"{_TABLES} in/features")


def _on_records(command: str, function: str) -> Case:
    return Case(command, function, "cohort", _FRAMES, _RECORDS)


def _server(command: str, method: str = "", reads: str = "") -> Case:
    function = method and f"mmsub_server.coordinator:Coordinator.{method}"
    listens = "--listen" in command
    libraries = f"{_SETTINGS} flwr.superlink.main" if listens else _SETTINGS
    command = f"server {command} --folder {'out' if method == 'init' else 'in/coordinator'}"
    return Case(command, function, "consortium", libraries, reads, listens=listens)


def _client(command: str, method: str = "", reads: str = "", until: str = "") -> Case:
    function = method and f"mmsub_client.hospital:Hospital.{method}"
    command = f"client {command} --folder {'out' if method == 'init' else 'in/hospital0'}"
    libraries = _ARRAYS if "tables" in reads else _SETTINGS
    case = Case(command, function, "consortium", libraries, reads, until)
    if until or method == "doctor":
        coordinator = "{mmsub} server serve --folder in/coordinator --listen {address}"
        return case._replace(libraries=f"{libraries} {_FLOWER}", beside=coordinator)
    return case


_PREDICT, _VALIDATE = "mmsub.trained.prediction:predict", "mmsub.jobs.validate.local:validate"
_JOBS, _LOGBOOK = "in/coordinator/jobs", "in/hospital0/logbook"
_HISTORY = f"{_LOGBOOK} in/hospital0/approved"
CASES = {
    "--help": Case("--help"),
    "demo": Case(
        "demo --out out", "mmsub_simulation.demonstration:demo", libraries=f"{_FRAMES} {_FLOWER}"
    ),
    "fetch": Case(
        "fetch public --url http://{address} --out out",
        "mmsub.drafting.cbioportal:fetch",
        "cohort",
        f"{_FRAMES} httpx",
        "in/public.tar.gz",
        beside="{python} -m http.server {port} -b 127.0.0.1 -d in",
    ),
    "init": Case(
        f"init {_RECORDS} --label subtype --site-column hospital --cnv in/cnv.txt.gz --out out",
        "mmsub.drafting.draft:init",
        "cohort",
        _FRAMES,
        _RECORDS,
    ),
    "check": _on_cohort(f"check {_STUDY}", "mmsub.trained.checking:check", _ARRAYS),
    "simulate": _on_cohort(
        f"simulate {_STUDY} --out out",
        "mmsub_simulation.simulation:simulate",
        f"{_ARRAYS} {_FLOWER}",
    ),
    "evaluate": _on_cohort(
        f"evaluate {_STUDY} --out out",
        "mmsub_simulation.evaluation:evaluate",
        f"{_FRAMES} {_FLOWER}",
    ),
    "compare": _on_cohort(
        f"compare {_STUDY} --out out --only-fold 0 --fusion WE --fusion WL --fusion WLB",
        "mmsub_simulation.comparison:compare",
        f"{_FRAMES} {_FLOWER}",
    ),
    "predict": _on_cohort(f"predict {_MODEL} --out out/calls.csv", _PREDICT),
    "predict, records": _on_records(
        "predict in/model --data in/records.yaml --out out/calls.csv", _PREDICT
    ),
    "predict --pages": _on_cohort(
        f"predict {_MODEL} --out out/calls.csv --pages out/pages",
        "mmsub.explanation.patients:patient_pages",
    ),
    "explain": _on_cohort(f"explain {_MODEL} --out out", "mmsub.explanation:explain"),
    "validate": _on_cohort(f"validate {_MODEL} --recalibrate --out out", _VALIDATE),
    "validate, follow-up": _on_records(
        "validate in/model --data in/follow_up.yaml --out out", _VALIDATE
    ),
    "predict(DataFrames)": Case(
        f"-c '{_FROM_FRAMES}'",
        "mmsub:predict",
        "cohort",
        _FRAMES,
        "in/clinical.csv in/cnv.parquet",
    ),
    "SubtypeClassifier.fit": _on_cohort(
        f"-c '{_FIT}'", "mmsub:SubtypeClassifier.fit", f"{_FRAMES} sklearn.base"
    ),
    "slides": Case(
        f"slides {_STUDY}", "mmsub.slides.prepare:prepare_slides", "slides", _FRAMES, "in/slides"
    ),
    "convert": Case(
        "convert in/a.pth --out out/a.safetensors",
        "mmsub.slides.weights:convert_weights",
        "weights",
        "typer torch",
        "in/a.pth",
    ),
    "server init": _server("init in/study.yaml --address localhost:9092", "init"),
    "server add": _server("add in/newcomer/card.json", "add"),
    "server remove": _server("remove C", "remove"),
    "server revoke": _server("revoke C", "revoke"),
    "server propose": _server("propose --again", "propose"),
    "server withdraw": _server("withdraw {proposal}", "withdraw"),
    "server resume": _server("resume {proposal}", "resume"),
    "server proposals": _server("proposals", "overview", _JOBS),
    "server models": _server("models", "overview", _JOBS),
    "server status": _server("status", "overview", _JOBS),
    "server serve": _server("serve --listen {address}"),
    "server run": _server("run --listen {address}"),
    "client init": _client(
        "init in/coordinator/invitation.json --name E --data in/tables/data.yaml",
        "init",
        "in/tables",
    ),
    "client card": _client("card", "card", "in/tables"),
    "client confirm": _client("confirm --fingerprint {members}", "confirm"),
    "client review": _client("review {proposal}", "review", f"in/tables {_LOGBOOK}"),
    "client approve": _client(
        "approve {proposal} --fingerprint {proposal}", "approve", f"in/tables {_LOGBOOK}"
    ),
    "client decline": _client("decline {proposal}", "decline"),
    "client proposals": _client("proposals", "overview", _HISTORY),
    "client models": _client("models", "overview", _HISTORY),
    "client status": _client("status", "overview", _HISTORY),
    "client fetch": _client("fetch {model}", "fetch"),
    "client doctor": _client("doctor", "doctor", f"in/tables {_LOGBOOK}"),
    "client audit": _client("audit", "audit", _LOGBOOK),
    "client recover": _client(
        "recover --officer Security --reason drill --spent 4000", "recover", _LOGBOOK
    ),
    "client serve": _client("serve", until="Connected to"),
    "client run": _client("run", reads="in/tables", until="Connected to"),
}
