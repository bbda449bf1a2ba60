import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.refusal import Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Round
from mmsub.jobs.base import Plan
from mmsub.models.linear import Linear
from mmsub.privacy.policy import Policy
from mmsub_client.gate.gate import Gate
from mmsub_client.gate.store import DiskStore
from mmsub_simulation.hospitals import split_into_sites
from tests.support import make_cohort, make_study


class ThirdParty(Linear):
    """A plug-in from outside mmsub, so a study with it may ask the questions of these tests."""


def third_party_study(**keys):
    study = make_study(**keys)
    section = study.modalities["x"].model_copy(update={"model": ThirdParty(kind="linear")})
    return study.model_copy(update={"modalities": {**study.modalities, "x": section}})


class Hospitals:
    """Sites with their own policies and folders, asked directly as a coordinator would."""

    def __init__(self, folder, study, *, cohort=None, nonce="first", **policy):
        self.folder, self.policy = folder, Policy(**policy)
        self.cohorts = split_into_sites(cohort or make_cohort())
        self.keys = {name: X25519PrivateKey.generate() for name in self.cohorts}
        cards = {
            name: self.policy.card(
                own.inputs, mask_key=self.keys[name].public_key().public_bytes_raw().hex()
            )
            for name, own in self.cohorts.items()
        }
        self.agreement = Agreement(study=study, sites=cards, nonce=nonce)
        self.noise = Plan(self.agreement).noise
        self.gates = {}
        for name in self.cohorts:
            self.start(name)

    def start(self, name):
        if name in self.gates:
            self.gates[name].store.close()
        self.gates[name] = Gate(
            Site(name, self.agreement.study, self.cohorts[name]),
            self.agreement,
            policy=self.policy,
            mask_key=self.keys[name],
            store=DiskStore(self.folder / name),
        )

    def stop(self):
        for gate in self.gates.values():
            gate.store.close()

    def ask(self, question, *, site="site0", number=0, sites=None):
        roster = Roster(self.agreement, sites)
        round_ = Round(
            [question], agreement=self.agreement.fingerprint, roster=roster, number=number
        )
        return np.frombuffer(self.gates[site].reply(round_.frames(site))[1], np.uint64)

    def refusal(self, question, **options):
        with pytest.raises(Refusal) as raised:
            self.ask(question, **options)
        return raised.value


@pytest.fixture
def hospitals(tmp_path):
    opened = []

    def open_hospitals(study, **options):
        if opened:
            opened[-1].stop()
        opened.append(Hospitals(tmp_path, study, **options))
        return opened[-1]

    yield open_hospitals
    if opened:
        opened[-1].stop()
