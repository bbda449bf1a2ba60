import subprocess
import sys

import pytest

from mmsub.privacy.accounting import gaussian_epsilon


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize(("multiplier", "steps"), [(0.6, 1), (3, 25), (40, 12), (200, 3)])
def test_the_closed_form_agrees_with_opacus(multiplier, steps, delta):
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(multiplier, 1.0, steps)]
    upper_bound = accountant.get_epsilon(delta, eps_error=0.002)
    assert 0 <= upper_bound - gaussian_epsilon(steps**0.5 / multiplier, delta) < 0.006


def run_without_networks(script, *arguments):
    absent = ["torch", "torch_geometric", "opacus", "captum"]
    start = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    command = [sys.executable, "-c", start + script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_default_private_study_needs_no_torch():
    done = run_without_networks(
        "from tests.support import make_cohort, make_study, run\n"
        "print(run(make_study(privacy={'epsilon': 8}), make_cohort(600)).record['privacy'])"
    )
    assert "'epsilon': 8" in done.stdout, done.stderr


def test_a_missing_extra_is_named_before_any_file_is_read():
    done = run_without_networks(
        "from mmsub_simulation import simulate\n"
        "study = {'classes': ['a', 'b'], 'modalities': {'table': {'model': 'mlp'}}}\n"
        "simulate(study, {'modalities': {'table': 'absent.csv'}})"
    )
    assert done.stderr.strip().endswith("run: uv pip install -e '.[networks]'")
