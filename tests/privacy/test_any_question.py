"""Whatever is asked, two sites that differ by one patient both refuse, or answer nearly alike.

Nothing here names a kind of question. Questions are recorded from private runs of every job, model
and fusion, or built from their fields' types, and then spoiled at random.
"""

import inspect
import pkgutil
import types
import typing
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import BaseModel

from mmsub import fusion
from mmsub._util.errors import MmsubError
from mmsub.federation import fixed_point
from mmsub.federation.agreement import TRAIN, Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Noise, PatientSum, Question, Scope, unflatten
from mmsub.federation.refusal import Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Round
from mmsub.jobs.base import Plan, job_names, job_of
from mmsub.privacy.mechanism import Draws
from mmsub.privacy.policy import Policy
from mmsub.study import load_study
from mmsub.study.plugins import ModelSettings
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import SiteStore
from tests.models.maps import cohort_of, draw_patients, pna_study
from tests.privacy.conftest import third_party_study
from tests.support import make_cohort, make_study, run_recording_totals

PRIVATE = {"privacy.epsilon": 8, "privacy.min_patients": 1}
SMALL = {"hidden": [3, 2], "private_steps": 2, "private_rate": 1}
POLICY = Policy(min_sites=1, min_patients=1)
KEY = X25519PrivateKey.from_private_bytes(bytes(range(32)))
PATIENTS = 12
# For a kind of question that is new, and for one that an earlier study has covered.
DRAWS = {True: 60, False: 6}


class Careless(PatientSum):
    """A newcomer's question: it checks nothing, mixes patients, and fails on a missing value."""

    modality: str
    width: int

    def scopes(self):
        return [Scope((self.modality,), None)]

    def shapes(self, study):
        return {"sums": (self.width,)}

    def sensitivity(self):
        return 1

    def rows(self, site, chosen):
        features = np.asarray_chkfinite(site.inputs(self.modality).features)
        yield (features * (-1) ** len(features))[:, : self.width]


class Blind(Question):
    """It claims to need no patient, and counts them."""

    reads_patients = False

    def scopes(self):
        return [Scope((), None)]

    def shapes(self, study):
        return {"count": ()}

    def answer(self, site):
        return {"count": np.array(len(site.cohort))}


class OneSite:
    """A default gate, and a runner that records what it asks."""

    def __init__(self, study, cohort, job, reused):
        card = POLICY.card(cohort.inputs, mask_key=KEY.public_key().public_bytes_raw().hex())
        self.agreement = Agreement(study=study, sites={"a": card}, nonce="", job=job, reused=reused)
        self.roster, self.round_trips, self.bytes_sent = Roster(self.agreement), 0, Counter()
        site, self.asked = Site("a", study, cohort), []
        self.gate = Gate(site, self.agreement, policy=POLICY, mask_key=KEY, store=SiteStore())

    def frames(self, question):
        return Round([question], agreement=self.agreement.fingerprint, roster=self.roster).frames(
            "a"
        )

    def answer(self, frames):
        self.gate.store = SiteStore()
        words = [np.frombuffer(frame, np.uint64) for frame in self.gate.reply(frames)[1:]]
        return fixed_point.decode(words[0], sites=1) if words else np.zeros(0)

    def outcome(self, frames):
        """All that the coordinator sees: the answer, or why there is none."""
        try:
            return self.answer(frames)
        except Exception as error:
            return error.code.name if isinstance(error, Refusal) else "FAILED"

    def run(self, stage, steps):
        totals = None
        try:
            while True:
                questions = steps.send(totals)
                self.asked += questions
                totals = [
                    unflatten(self.answer(self.frames(q)), q.shapes(self.agreement.study))
                    for q in questions
                ]
        except StopIteration as finished:
            return finished.value


def small(kind):
    fields = ModelSettings.find(kind).model_fields
    return {"kind": kind} | {key: value for key, value in SMALL.items() if key in fields}


def private_studies(synthetic, folder):
    """Each model on each modality that has it, each fusion, and a third party's model."""
    tables = make_cohort(150)
    yield third_party_study(**PRIVATE), tables
    for kind in [m.name for m in pkgutil.iter_modules(fusion.__path__) if m.name[0] != "_"]:
        models = {f"modalities.{name}.model": small("linear") for name in "xy"}
        yield make_study(**PRIVATE, **models, fusion=kind), tables
    graphs, tried = cohort_of(folder, draw_patients(60, seed=0, side=3)), {"linear"}
    for name in ("clinical", "image", "cnv", "graph"):
        study, cohort = (pna_study(), graphs) if name == "graph" else synthetic(name, "linear")
        for kind in sorted(set(study.modalities[name].models) - tried):
            tried.add(kind)
            changed = load_study(study, {f"modalities.{name}.model": small(kind), **PRIVATE})
            yield changed, cohort.select(np.arange(len(cohort)) < 100)


def spoiled_array(array, random):
    some = random.random(array.shape) < 0.3
    with np.errstate(all="ignore"):
        options = [
            lambda: array.reshape(-1, 1),
            lambda: array.ravel()[:1],
            lambda: array[..., None] if array.ndim else array,
            lambda: np.resize(array, (random.choice([PATIENTS - 1, PATIENTS, 3000]), 1)),
            lambda: np.where(some, random.choice([np.nan, np.inf, 1e300]), array),
            lambda: array * random.choice([0, -1, 30, 1e4, 1e30]),
            lambda: np.ones_like(array),
            lambda: array.astype(random.choice(["f2", "f4", "i8", "?", "c16"])),
            lambda: (random.normal(size=array.shape) * 3).astype(array.dtype),
        ]
        return options[random.integers(len(options))]()


def spoiled(value, random):
    """The same with one part changed, at any depth."""

    def pick(options):
        return list(options)[random.integers(len(options))]

    match value:
        case ArrayBundle() if not value.arrays or random.random() < 0.2:
            width = len(value["kept"]) if "kept" in value else 8
            extra = {"precision": np.zeros((width, width))} if random.random() < 0.5 else {}
            return ArrayBundle(value.arrays | extra, spoiled(value.meta, random))
        case ArrayBundle():
            name = pick(value.arrays)
            return ArrayBundle(
                value.arrays | {name: spoiled_array(value[name], random)}, value.meta
            )
        case Noise():
            return pick([None, value.model_copy(update={"release": "inventory", "group": "all"})])
        case BaseModel() if names := list(type(value).model_fields):
            arrays = [n for n in names if not isinstance(getattr(value, n), str | int | Noise)]
            name = pick(names + 3 * arrays)
            return value.model_copy(update={name: spoiled(getattr(value, name), random)})
        case dict() if value:
            key = pick(value)
            changed = value | {key: spoiled(value[key], random)}
            return pick([changed, changed, {key: value[key]}, dict(reversed(value.items()))])
        case tuple() if value:
            return pick([value[1:], value * 2, (spoiled(value[0], random), *value[1:])])
        case bool():
            return not value
        case int() | float():
            return pick([0, 1, -1, value + 1, value * 1000, 10**12])
        case str():
            return pick(["x", "y", "", "image"])
    return value


def built(annotation, name, donors, random):
    """A value for a field: one that a recorded question had under that name, or any of its type."""
    if name in donors and random.random() < 0.8:
        return donors[name][random.integers(len(donors[name]))]
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        return built(parts[0], name, donors, random)
    if origin is tuple:
        return (built(parts[0], "", donors, random),)
    if origin is dict:
        return {built(parts[0], "modality", donors, random): built(parts[1], "", donors, random)}
    if annotation is Noise:
        return donors["noise"][0]
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields.items()
        return annotation.model_construct(
            **{key: built(field.annotation, key, donors, random) for key, field in fields}
        )
    bundle = ArrayBundle({"weights": random.normal(size=(9, 3))})
    return {int: 3, float: 1.0, bool: False, str: "x", ArrayBundle: bundle}.get(annotation, ())


def neighbours(study, cohort, random):
    """For each side of the split: a small cohort with one odd patient of that side, and without."""
    site = Site("", study, cohort)
    complete = cohort.present(list(cohort.inputs)).all(axis=1)
    for group in ("training", "held_out"):
        odd = cohort.patients[np.flatnonzero(site.members(group) & complete)[0]]
        others = random.choice(
            [p for p in cohort.patients if p != odd], PATIENTS - 1, replace=False
        )
        larger, inputs = cohort.select(np.isin(cohort.patients, [odd, *others])), {}
        for name, own in larger.inputs.items():
            features = own.features.copy()
            first = np.nan if random.random() < 0.6 else 0
            features[own.patients.index(odd), :2] = first, random.choice([0, 1e6, -1e30])
            inputs[name] = replace(own, features=features)
        larger = replace(larger, inputs=inputs)
        yield group, larger, larger.select(np.array(larger.patients) != odd)


@pytest.fixture(autouse=True)
def before_noise(monkeypatch):
    monkeypatch.setattr(Draws, "normal", lambda self, size: np.zeros(size))
    monkeypatch.setattr(Draws, "sample", lambda self, site, noise: site.members(noise.group))


@pytest.mark.filterwarnings("ignore")
def test_one_patient_decides_no_refusal_and_moves_no_answer_past_its_sensitivity(
    synthetic, tmp_path
):
    random, answered, planned = np.random.default_rng(0), Counter(), set()
    exact = {type(q): q for q, _ in run_recording_totals(make_study(), make_cohort())[1]}
    for study, cohort in private_studies(synthetic, tmp_path):
        model = None
        for job in sorted(job_names(), key=lambda name: name != TRAIN):
            takes_model = hasattr(job_of(Agreement.model_construct(job=job)), "model")
            digests = {n: own.digest for n, own in model.modalities.items()} if takes_model else {}
            whole = OneSite(study, cohort, job, digests)
            plan = Plan(whole.agreement)
            try:
                noises = list(plan.noise.values())
            except MmsubError:
                break
            if job == TRAIN:
                model = plan.job.run(whole).model
            elif planned.issuperset(plan.kinds.values()):
                continue
            else:
                # A job that works on a finished model gets the one just trained.
                (replace(plan.job, model=model) if takes_model else plan.job).run(whole)
            donors = defaultdict(list, noise=noises)
            for question in whole.asked:
                for name, value in question:
                    donors[name].append(value)
            recorded = {(type(q), getattr(q, "modality", "")): q for q in whole.asked}
            questions = list(recorded.values())
            for question in recorded.values():
                check_rounding(question, study, cohort)
                draws = DRAWS[question.reads_patients and not answered[type(question)]]
                questions += [spoiled(question, random) for _ in range(draws)]
            for kind in [k for k in Question.kinds.values() if not inspect.isabstract(k)]:
                if kind not in planned and (kind.__name__ in plan.kinds or not planned):
                    questions += [built(kind, "", donors, random) for _ in range(10)]
                    questions += [exact[kind]] if kind in exact else []
            planned |= set(plan.kinds.values())
            pairs = [
                (group, OneSite(study, larger, job, digests), OneSite(study, smaller, job, digests))
                for group, larger, smaller in neighbours(study, cohort, random)
            ]
            for question in questions:
                answered[type(question)] += compare(question, pairs, plan)

    sums = {kind for kind in planned if issubclass(kind, PatientSum)}
    own = {kind for kind in sums if kind.__module__.startswith(("mmsub.", __name__))}
    assert Careless in own
    assert not [kind.__name__ for kind in own if not answered[kind]], "never answered"


def check_rounding(question, study, cohort):
    """Rows that are computed together have the very bits that they would have alone."""
    if not vars(type(question)).get("batched"):
        return
    site = Site("", study, cohort.select(np.arange(len(cohort)) < 2 * PATIENTS))

    def rows(site):
        for block in question.rows(site, site.members("all")):
            if isinstance(block, np.ndarray):
                yield from map(bytes, block)

    alone = [row for at in range(len(site.cohort)) for row in rows(site.of_patient(at))]
    assert list(rows(site)) == alone, type(question)


def compare(question, pairs, plan):
    """Whether the sites answered with anything but zeros."""
    answered = False
    for group, larger, smaller in pairs:
        try:
            frames = larger.frames(question)
        except Exception:
            return False
        one, other = larger.outcome(frames), smaller.outcome(frames)
        if isinstance(one, str) or isinstance(other, str):
            assert str(one) == str(other), question
            continue
        limit = 0
        if len(one) and question.reads_patients:
            covered = plan.noise[question.noise.release].group in ("all", group)
            limit = question.sensitivity() * covered
        assert np.linalg.norm(one - other) <= limit * (1 + 1e-4) + 1e-5, question
        answered |= bool(one.any())
    return answered
