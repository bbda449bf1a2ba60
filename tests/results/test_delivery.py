from mmsub.readers.cohort import read_cohort
from mmsub.study import load_study
from mmsub_server.stages import train
from mmsub_simulation.hospitals import federate, open_gates


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_each_site_gets_the_coordinators_model_and_keeps_its_failures(synthetic_files, tmp_path):
    study = load_study(synthetic_files[0])
    cohort = read_cohort(study, synthetic_files[1], for_training=True)
    broken, *others = sorted(set(cohort.sites))
    (tmp_path / broken).write_text("a file where the folder should be")
    gates = open_gates(study, cohort, folder_of=lambda site: tmp_path / site)
    messages = []

    federate(gates, train, wiretap=messages.append).model.save(tmp_path / "coordinator")

    expected = files(tmp_path / "coordinator")
    assert len(expected) > 2
    assert all(files(tmp_path / site / "model") == expected for site in others)
    assert not any(str(tmp_path).encode() in message for message in messages)
