"""Every op gives the answers of real Paddle. The emulator takes a third of the cases by default."""

import pytest
from paddle_cases import CASES, assert_matches_paddle


def parameter(index, case):
    marks = [pytest.mark.slow_to_emulate] if index % 3 else []
    return pytest.param(case, marks=marks, id=f"{case['op']}-{case['name']}")


@pytest.mark.parametrize("case", [parameter(*pair) for pair in enumerate(CASES)])
def test_matches_paddle(case, device):
    assert_matches_paddle(case, device)
