"""From nothing to an approved agreement, with no network."""

import json
import shutil

import pytest
import yaml

from benchmarks._consortium import EXACT, TRUSTING, Consortium, split_data
from mmsub._util.errors import MmsubError
from mmsub.deployment.documents import Card, Invitation, Proposal, split_address
from mmsub.study import load_study
from mmsub_client.hospital import Hospital
from mmsub_client.site_gate import SiteGate
from mmsub_server.certificates import make_certificate
from mmsub_server.coordinator import Coordinator


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def set_policy(hospital, **rules):
    hospital.policy_file.write_text(yaml.safe_dump(rules))


@pytest.fixture
def coordinator(tmp_path, study):
    return Coordinator.init(tmp_path / "coordinator", study, address="localhost")


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize(
    ("overrides", "epsilon"),
    [(None, 7.2), ({"seed": 3}, 7.2), (EXACT, None), ({"privacy.epsilon": 3}, 3)],
)
def test_only_a_stated_null_gives_up_privacy(tmp_path, study, as_object, overrides, epsilon):
    given = load_study(study) if as_object else study
    coordinator = Coordinator.init(tmp_path, given, address="localhost", overrides=overrides)
    assert coordinator.invitation.study.privacy.epsilon == epsilon


def test_a_study_without_privacy_needs_trust(tmp_path, study, sites, consortium):
    hospital = consortium.hospitals["A"]
    review = hospital.review(consortium.coordinator.agreement_file)
    assert "can recover a patient's record" in " ".join(review.description.split())
    set_policy(hospital, min_sites=1)
    with pytest.raises(MmsubError, match="trust_coordinator: true"):
        consortium.agree()
    with pytest.raises(MmsubError, match="no longer holds"):
        SiteGate(hospital)


def test_proposing_names_the_consent_that_few_holders_must_give(tmp_path, study, sites):
    with pytest.raises(MmsubError, match="'min_sites: 2' in their policies: A, B"):
        Consortium(tmp_path, study, sites, policy={})


def test_nothing_secret_or_private_is_handed_over(consortium):
    coordinator, hospital = consortium.coordinator, consortium.hospitals["A"]
    for path in (coordinator.invitation_file, coordinator.agreement_file, hospital.card_file):
        text = path.read_text()
        assert not any(word in text for word in ("PRIVATE", "DEMO-", str(hospital.profile.data)))
    for key in (*hospital.folder.glob("keys/*.key"), coordinator.folder / "tls" / "key.pem"):
        assert key.stat().st_mode & 0o077 == 0


def test_a_changed_study_does_not_match_its_fingerprint(consortium):
    hospital, file = consortium.hospitals["A"], consortium.coordinator.agreement_file
    told = consortium.coordinator.agreement.fingerprint
    for path in (file, hospital.approval_file):
        edit(path, lambda content: content["agreement"]["study"].update(seed=7))
    with pytest.raises(MmsubError, match="another fingerprint"):
        hospital.approve(hospital.review(file), told)
    with pytest.raises(MmsubError, match="not the one that was approved"):
        hospital.run()


@pytest.mark.parametrize(
    "change",
    [{"may_be_left_behind": True}, {"modalities": ["cnv"]}, {"mask_key": "ab" * 32}],
    ids=lambda change: next(iter(change)),
)
def test_an_altered_card_is_not_approved(consortium, change):
    hospital, file = consortium.hospitals["A"], consortium.coordinator.agreement_file
    edit(file, lambda content: content["agreement"]["sites"]["A"].update(change))
    with pytest.raises(MmsubError, match="ask for a new agreement"):
        hospital.approve(hospital.review(file), Proposal.load(file).agreement.fingerprint)


def test_an_agreement_of_another_release_opens(consortium):
    edit(consortium.coordinator.agreement_file, lambda content: content.update(mmsub="0.1.0"))
    assert consortium.hospitals["A"].review(consortium.coordinator.agreement_file).objections == []


def test_the_coordinators_text_cannot_redraw_the_terminal(consortium):
    consortium.coordinator.propose(overrides={"name": "x\x1b[2J\nFingerprint: 0"})
    text = consortium.hospitals["A"].review(consortium.coordinator.agreement_file).description
    assert "\x1b" not in text
    assert text.count("\nFingerprint") == 1


def test_sites_come_and_go_and_the_others_keep_their_keys(tmp_path, sites, consortium):
    coordinator, before = consortium.coordinator, consortium.coordinator.agreement
    assert coordinator.propose() == before
    name, policy = "../Hôpital 'D'", tmp_path / "policy.yaml"
    late = Hospital.init(
        tmp_path / "d", coordinator.invitation_file, name=name, data=sites["C"], policy=policy
    )
    coordinator.add(late.card_file)
    coordinator.revoke("C")
    with pytest.raises(MmsubError, match="'C' is revoked"):
        coordinator.run()
    with pytest.raises(MmsubError, match="revoked"):
        coordinator.add(consortium.hospitals.pop("C").card_file)
    consortium.hospitals[name] = late
    consortium.agree()
    assert set(late.agreement.sites) == {"A", "B", name}
    assert late.agreement.sites["A"] == before.sites["A"]


def test_one_hospital_cannot_be_enrolled_twice(consortium):
    card = consortium.hospitals["A"].card_file
    for name, message in (("A2", "a key of 'A'"), ("B", "another key"), ("A\nB", "printable")):
        edit(card, lambda content, name=name: content.update(name=name))
        with pytest.raises(MmsubError, match=message):
            consortium.coordinator.add(card)


def test_a_hospital_can_be_renamed_or_come_back_with_new_keys(consortium):
    hospital, coordinator = consortium.hospitals["C"], consortium.coordinator
    keys = hospital.keys.public
    Hospital.init(hospital.folder, coordinator.invitation_file, name="Central")
    with pytest.raises(MmsubError, match="mmsub server remove"):
        coordinator.add(hospital.card_file)
    coordinator.remove("C")
    with pytest.raises(MmsubError, match="'C' is revoked or removed"):
        coordinator.run()
    coordinator.add(hospital.card_file)
    assert coordinator.propose().sites["Central"].node_key == keys["node_key"]

    coordinator.revoke("Central")
    shutil.rmtree(hospital.folder / "keys")
    Hospital.init(hospital.folder, coordinator.invitation_file)
    assert coordinator.add(hospital.card_file)["Central"].node_key != keys["node_key"]


def test_a_new_address_keeps_the_study(study, consortium):
    coordinator = consortium.coordinator
    proposed = coordinator.propose(overrides={"seed": 5}).study
    Coordinator.init(coordinator.folder, address="localhost:9444", overwrite=True)
    assert coordinator.invitation.address == "localhost:9444"
    assert coordinator.propose().study == proposed
    Coordinator.init(coordinator.folder, study, address="localhost", overwrite=True)
    assert coordinator.propose(again=True).study == proposed


def test_a_first_init_says_what_it_needs(tmp_path, coordinator):
    with pytest.raises(MmsubError, match="Name a study"):
        Coordinator.init(tmp_path / "c", address="localhost")
    with pytest.raises(MmsubError, match="--name and --data"):
        Hospital.init(tmp_path / "h", coordinator.invitation_file, name="H")
    with pytest.raises(MmsubError, match="check --folder"):
        Coordinator(tmp_path / "typo").run()


@pytest.mark.parametrize(
    "keys",
    [
        {"fusion": "transformer"},
        {"modalities.cnv.model": {"kind": "snn", "hidden": [256, 64]}},
        {"modalities.clinical.model": "text"},
    ],
)
def test_what_differential_privacy_rules_out_is_not_proposed(consortium, keys):
    before = consortium.coordinator.agreement
    with pytest.raises(MmsubError, match="differential privacy"):
        consortium.coordinator.propose(overrides={"privacy.epsilon": 8, **keys})
    assert consortium.coordinator.agreement == before


def test_a_mistyped_modality_in_a_policy_is_named(consortium, caplog):
    set_policy(consortium.hospitals["A"], modalities=["cnv", "clinicl"])
    consortium.hospitals["A"].card()
    assert "Did you mean 'clinical'?" in caplog.text


def test_a_site_column_does_not_split_a_site(tmp_path, coordinator, split):
    hospital = Hospital.init(tmp_path / "h", coordinator.invitation_file, name="H", data=split[1])
    assert hospital.doctor()[0].text.startswith("320 patients")


def test_a_site_uses_only_what_its_policy_and_card_allow(tmp_path, sites, consortium):
    hospital, coordinator = consortium.hospitals["A"], consortium.coordinator
    set_policy(hospital, **TRUSTING, modalities=["cnv", "clinical"])
    assert "do not include image" in hospital.review(coordinator.agreement_file).objections[0]
    assert hospital.card().site.modalities == ("cnv", "clinical")
    coordinator.add(hospital.card_file)
    consortium.agree()
    set_policy(hospital, **TRUSTING)
    assert list(hospital.examine(hospital.agreement)[0].inputs) == ["cnv", "clinical"]

    # Its data file now lacks a modality that its card promises.
    edit(
        hospital.folder / "hospital.json", lambda content: content.update(data=str(tmp_path / "d"))
    )
    data = yaml.safe_load(sites["A"].read_text())
    data["labels"]["path"] = str(sites["A"].with_suffix(".csv"))
    del data["modalities"]["cnv"]
    (tmp_path / "d").write_text(yaml.safe_dump(data))
    assert "says that it holds cnv" in hospital.review(coordinator.agreement_file).objections[0]


def test_a_small_site_cannot_consent_to_being_left_behind(tmp_path, study, synthetic_files):
    sites, _ = split_data(synthetic_files[1], dict.fromkeys("AB", ("cnv", "clinical")), tmp_path)
    policy = {**TRUSTING, "may_be_left_behind": True}
    overrides = {**EXACT, "modalities.image.optional": True}
    consortium = Consortium(tmp_path, study, sites, policy=policy, overrides=overrides)
    labels = sites["A"].with_suffix(".csv")
    labels.write_text("".join(labels.read_text().splitlines(keepends=True)[:10]))
    with pytest.raises(MmsubError, match="may_be_left_behind: false"):
        consortium.agree()
    with pytest.raises(MmsubError, match="may_be_left_behind: false"):
        consortium.hospitals["A"].card()


def test_running_init_again_keeps_the_keys(sites, consortium):
    hospital, coordinator = consortium.hospitals["A"], consortium.coordinator
    card = Card.load(hospital.card_file)
    Hospital.init(hospital.folder, coordinator.invitation_file, name="A", data=sites["A"])
    assert Card.load(hospital.card_file) == card
    with pytest.raises(MmsubError, match="--overwrite"):
        Coordinator.init(coordinator.folder, "tcga_brca", address="localhost")


def test_a_coordinator_may_bring_its_own_certificate(tmp_path, study):
    own = {"certificate": tmp_path / "cert.pem", "key": tmp_path / "key.pem"}
    signer = make_certificate("study.example.org", *own.values())
    # As users save it: with a private key in the same file.
    (tmp_path / "bundle.pem").write_text(signer + own["key"].read_text())
    for address, authority, message in [
        ("study.example.org", None, "--authority"),
        ("other.example.org", tmp_path / "bundle.pem", "name other.example.org"),
    ]:
        with pytest.raises(MmsubError, match=message):
            Coordinator.init(tmp_path / "c", study, address=address, authority=authority, **own)
    coordinator = Coordinator.init(
        tmp_path / "c", study, address="study.example.org", authority=tmp_path / "bundle.pem", **own
    )
    assert coordinator.invitation.authority == signer


def test_addresses_as_users_type_them():
    assert split_address(" https://Study.Example.org:443/") == ("study.example.org", 443)
    assert split_address("[::1]") == ("::1", 9443)
    for wrong in ("http://host", "host:0", "host:70000", "user@host", "host/path", ""):
        with pytest.raises(MmsubError, match="not an address"):
            split_address(wrong)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\x00", b"[" * 100_000, b" " * (9 << 20)], ids=len
)
def test_a_damaged_paper_gets_a_clear_error(tmp_path, content):
    (tmp_path / "paper").write_bytes(content)
    with pytest.raises(MmsubError, match="an invitation"):
        Invitation.load(tmp_path / "paper")


def test_the_wrong_paper_is_named(tmp_path, coordinator):
    shutil.copy(coordinator.invitation_file, tmp_path / "card.json")
    with pytest.raises(MmsubError, match="not a hospital's card"):
        coordinator.add(tmp_path / "card.json")
