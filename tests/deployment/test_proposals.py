"""What a site does with the proposals that it is sent, with no network."""

import hashlib
import shutil
from contextlib import closing

import pytest
import yaml

from benchmarks._consortium import StandingConsortium
from benchmarks._synthetic import STUDY, write_hospital, write_hospitals
from mmsub._util.errors import MmsubError
from mmsub.deployment.check_in import MAX_PROPOSAL_BYTES, Decision, Notice, Standing
from mmsub.deployment.documents import Proposal
from mmsub.deployment.status import StatusWriter
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Round
from mmsub.privacy.budget import Charge, add_up
from mmsub.privacy.expectation import DEFAULT_EPSILON
from mmsub.privacy.policy import Policy
from mmsub_client.hospital import Hospital
from mmsub_client.machine import Device
from mmsub_client.node import Node
from mmsub_client.proposals import MOST_IN_AN_HOUR, Proposals
from mmsub_client.site_gate import SiteGate
from mmsub_server.coordinator import Coordinator


@pytest.fixture(scope="module")
def enrolled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proposals")
    data = write_hospitals(folder, "ABC", 30)
    return StandingConsortium(folder, STUDY, data, overrides=None, policy={})


@pytest.fixture
def coordinator(enrolled, tmp_path):
    return Coordinator(shutil.copytree(enrolled.coordinator.folder, tmp_path / "coordinator"))


@pytest.fixture
def hospital(enrolled, tmp_path):
    return Hospital(shutil.copytree(enrolled.hospitals["A"].folder, tmp_path / "A"))


def content_of(agreement):
    return Proposal(agreement=agreement).model_dump_json().encode()


def send(proposals, fingerprint, content):
    notice = Notice(open=[fingerprint], attached=[fingerprint])
    (reply,) = proposals.check_in([notice.model_dump_json().encode(), content])
    return Standing.model_validate_json(reply).decisions[fingerprint]


def offer(hospital, agreement):
    return send(Proposals(hospital), agreement.fingerprint, content_of(agreement))


def approve(hospital, agreement):
    offer(hospital, agreement)
    hospital.confirm(agreement.members_fingerprint)
    review = hospital.review(agreement.fingerprint)
    hospital.approve(review, agreement.fingerprint)
    return review


def size(hospital):
    return sum(path.stat().st_size for path in hospital.folder.rglob("*") if path.is_file())


def roll_call(hospital, agreement):
    node = Node(hospital, StatusWriter(hospital.folder, ""), print)
    try:
        node.reply([Round([], agreement=agreement.fingerprint, roster=Roster(agreement)).header])
    except Refusal as refusal:
        return refusal.code
    finally:
        node.close()


def test_one_job_of_each_kind_fits_the_default_budget():
    charges = [Charge.in_full(own, 1e-5, sampled=False) for own in DEFAULT_EPSILON.values()]
    assert 7.9 < add_up(charges).epsilon <= Policy().epsilon_budget


def test_only_an_approval_that_stands_lets_a_job_begin(coordinator, hospital):
    agreement = coordinator.propose()
    assert offer(hospital, agreement) is Decision.WAITING
    assert roll_call(hospital, agreement) is Code.NOT_APPROVED
    approve(hospital, agreement)
    assert (offer(hospital, agreement), roll_call(hospital, agreement)) == ("approved", None)
    hospital.decline(agreement.fingerprint[:6].upper())
    assert offer(hospital, agreement) is Decision.DECLINED
    assert roll_call(hospital, agreement) is Code.NOT_APPROVED


def test_patients_who_come_after_the_approval_are_read_at_the_roll_call(
    coordinator, hospital, tmp_path
):
    data = write_hospital(tmp_path / "data", 0, 30)
    Hospital.init(hospital.folder, coordinator.invitation_file, data=data)
    approve(hospital, agreement := coordinator.propose())
    header = Round([], agreement=agreement.fingerprint, roster=Roster(agreement)).header
    with closing(Node(hospital, StatusWriter(hospital.folder, ""), print)) as node:
        ahead = node.open_gate(agreement.fingerprint)
        node.reply([header])
        assert node._gate is ahead
        for table in write_hospital(tmp_path / "more", 0, 40).parent.glob("*.csv"):
            shutil.copy(table, data.parent)
        node.reply([header])
        assert len(node._gate.site.cohort) == 40


def test_a_changed_key_must_be_confirmed_again(coordinator, hospital):
    first = coordinator.propose(job="survey")
    approve(hospital, first)
    offer(hospital, second := coordinator.propose())
    assert hospital.review(second.fingerprint).objections == []
    sites = second.sites | {"B": second.sites["B"].model_copy(update={"mask_key": "ab" * 32})}
    forged = Agreement(study=second.study, sites=sites, nonce="")
    offer(hospital, forged)
    with pytest.raises(MmsubError, match="has not confirmed these members"):
        hospital.approve(hospital.review(forged.fingerprint), forged.fingerprint)
    with pytest.raises(MmsubError, match="approve nothing"):
        hospital.confirm(first.members_fingerprint)


def test_a_proposal_against_the_policy_is_refused_with_the_rule(coordinator, hospital):
    agreement = coordinator.propose(overrides={"privacy.epsilon": None})
    assert offer(hospital, agreement) is Decision.AGAINST_POLICY
    (job,) = hospital.overview().proposals
    assert job.state == "refused"
    assert "trust_coordinator: true" in job.note
    with pytest.raises(MmsubError, match="trust_coordinator: true"):
        approve(hospital, agreement)
    hospital.policy_file.write_text("trust_coordinator: true")
    assert offer(hospital, agreement) is Decision.WAITING


def test_what_is_oversized_or_unreadable_is_not_kept(coordinator, hospital):
    agreement, before = coordinator.propose(), size(hospital)
    content, proposals = content_of(agreement), Proposals(hospital)
    padded = content + b" " * MAX_PROPOSAL_BYTES
    assert send(proposals, agreement.fingerprint, padded) is Decision.OVERSIZED
    for spoiled in (
        b"[" * 100_000,
        content.replace(b'"nonce":"', b'"nonce":"0'),
        content.replace(b'"nonce":"', b'"job":"base","nonce":"'),
        content.replace(b'"kind":"table"', b'"kind":"os"'),
    ):
        assert send(proposals, agreement.fingerprint, spoiled) is Decision.UNREADABLE
    for notice in (
        b'{"open": ["../../policy"]}',
        b'{"open": [%s]}' % b",".join([b'"' + b"0" * 64 + b'"'] * 17),
    ):
        with pytest.raises(Refusal, match="over 16 proposals"):
            proposals.check_in([notice])
    assert size(hospital) == before


def test_a_thousand_proposals_fill_neither_the_disk_nor_the_log(
    coordinator, hospital, caplog, monkeypatch
):
    agreement, proposals = coordinator.propose(), Proposals(hospital)
    content, terms = content_of(agreement), agreement.model_dump_json().encode()
    # The site's own files do not change here, and reading them a thousand times is slow.
    monkeypatch.setattr(Hospital, "objections", lambda self, agreement: [])
    assert send(proposals, agreement.fingerprint, content) is Decision.WAITING
    before = size(hospital)
    assert {send(proposals, agreement.fingerprint, content) for _ in range(1000)} == {"waiting"}
    decisions = []
    for number in range(1000):
        nonces = agreement.nonce.encode(), b"%032d" % number
        fingerprint = hashlib.sha256(terms.replace(*nonces)).hexdigest()
        decisions.append(send(proposals, fingerprint, content.replace(*nonces)))
        assert len(list(hospital.folder.glob("proposals/*"))) <= 1
    assert decisions.count(Decision.TOO_MANY) == 1001 - MOST_IN_AN_HOUR
    assert size(hospital) <= before
    assert caplog.text.count("more are refused") == 1


def test_the_same_proposal_is_queued_once_and_an_unsent_one_is_corrected(coordinator):
    survey, training = coordinator.propose(job="survey"), coordinator.propose()
    assert (survey.study.privacy.epsilon, training.study.privacy.epsilon) == (1, 7.2)
    assert coordinator.propose(job="survey") == survey
    corrected = coordinator.propose(overrides={"seed": 1})
    assert list(coordinator.entries()) == [survey.fingerprint, corrected.fingerprint]
    coordinator.withdraw(corrected.fingerprint[:12])
    assert coordinator.propose() != corrected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"job": "surveys"}, "Did you mean 'survey'"),
        ({"job": "validate"}, "--model MODEL"),
        ({"model": "model"}, "--job validate"),
        ({"job": "survey", "prior": "model"}, "for --job train"),
    ],
)
def test_options_that_do_not_suit_the_job_are_named(coordinator, options, message):
    with pytest.raises(MmsubError, match=message):
        coordinator.propose(**options)


def test_a_card_gains_the_modalities_of_a_new_study(coordinator, hospital, tmp_path):
    data = yaml.safe_load(hospital.profile.data.read_text())
    for source in (data["labels"], *data["modalities"].values()):
        source["path"] = str(hospital.profile.data.with_name(source["path"]))
    data["modalities"]["other"] = data["modalities"]["assay"]
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(data, sort_keys=False))
    Hospital.init(hospital.folder, coordinator.invitation_file, data=tmp_path / "data.yaml")
    sections = {"clinical": STUDY["modalities"]["clinical"], "other": STUDY["modalities"]["assay"]}
    offer(hospital, survey := coordinator.propose(STUDY | {"modalities": sections}, job="survey"))
    assert set(hospital.card(survey.fingerprint).site.modalities) == {"assay", "clinical", "other"}


def test_a_site_approved_with_a_gpu_does_not_drop_to_the_cpu(coordinator, hospital, monkeypatch):
    if pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    agreement = coordinator.propose(overrides={"modalities.assay.model": "mlp"})
    assert "NO GPU was found" in approve(hospital, agreement).description
    SiteGate(hospital).close()
    with monkeypatch.context() as patch:
        patch.setattr("mmsub_client.hospital.find_device", lambda *_: Device("A GPU.", True))
        approve(hospital, agreement)
    with pytest.raises(MmsubError, match="approved with a GPU"):
        SiteGate(hospital)


def test_a_site_without_the_weights_approves_nothing(coordinator, hospital):
    pytest.importorskip("transformers")
    hospital.policy_file.write_text("trust_coordinator: true")
    text = {"kind": "text", "pretrained": "/not/a/repository"}
    agreement = coordinator.propose(
        overrides={"privacy.epsilon": None, "modalities.clinical.model": text}
    )
    with pytest.raises(MmsubError, match="no repository"):
        approve(hospital, agreement)
    assert not hospital.approved
