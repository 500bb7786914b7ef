"""Every op gives the answers of real Paddle."""

import pytest
from paddle_cases import CASES, assert_matches_paddle


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}-{case['name']}")
def test_matches_paddle(case, device):
    assert_matches_paddle(case, device)
