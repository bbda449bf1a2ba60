import pytest

from mmsub._util.errors import MmsubError
from mmsub.settings import read_yaml
from mmsub.study import load_study


@pytest.mark.parametrize("name", ["tcga_brca", "paper"])
def test_a_shipped_study_loads_by_name_and_survives_being_stored(name):
    study = load_study(name)
    assert load_study(study.model_dump(mode="json")) == study


def test_every_problem_is_reported_at_once_with_a_suggestion():
    overrides = {"privacy.epsilom": 3, "modalities.cnv.model.kind": "attention", "seed": -1}
    with pytest.raises(MmsubError) as raised:
        load_study("tcga_brca", overrides)
    assert len(str(raised.value).splitlines()) == 3
    assert "Did you mean 'epsilon'?" in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"classes": ["a", "a"], "label_aliases": {}}, "names a class twice"),
        ({"classes": ["a", "A"], "label_aliases": {}}, "has two meanings"),
        ({"label_aliases.LumA": ["Basal"]}, "two meanings"),
        ({"modalities.methylation": {}}, "Unknown kind 'methylation'"),
        ({"fusion.contrasts": [["LumA", "LumC"]]}, "Unknown class 'LumC'"),
        ({"modalities.rna": "table", "privacy.epsilon": 8}, "modalities.rna needs `range"),
        ({"classes.first": "x"}, "Set 'classes' as a whole"),
    ],
)
def test_a_study_that_contradicts_itself_is_refused(overrides, message):
    with pytest.raises(MmsubError, match=message):
        load_study("tcga_brca", overrides)


def test_a_missing_study_is_not_replaced_by_a_shipped_one_of_that_name():
    for path in ("tcga_brca.yaml", "mine/tcga_brca.yaml"):
        with pytest.raises(MmsubError, match="Cannot read"):
            load_study(path)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "expands past the limit"),
        ("a: &a [*a]", "expands past the limit"),
        ("a: " + "[" * 10_000, "expands past the limit"),
        ("a: 1\na: 2", "'a' is repeated on line 2"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "holds no"),
        ("a: " + "x" * (5 << 20), "over the limit"),
    ],
    ids=range(7),
)
def test_bad_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(MmsubError, match=message):
        read_yaml(tmp_path / "study.yaml")


def test_classes_that_a_table_could_not_tell_apart_are_refused_when_the_study_loads():
    with pytest.raises(MmsubError, match="'LuminalA' has two meanings"):
        load_study({"classes": ["Luminal A", "LuminalA"], "modalities": {"table": {}}})
