"""As the noise falls below the claim, neither the verdict nor the stated power improves."""

import itertools

import pytest
from routes import ROUTES

RANKS = {"violated": 0, "inconclusive": 1, "consistent": 2}


@pytest.mark.slow_except("recipe_poisson", "[gradient]", "mislabelled", "blank")
@pytest.mark.parametrize("name", ROUTES)
def test_less_noise_never_gets_a_better_verdict(name):
    correct, *leaky = (ROUTES[name](share, seed=0) for share in (1, 0.5, 0.2, 0))
    ranks = [RANKS[result.verdict] for result in (correct, *leaky)]
    assert ranks == sorted(ranks, reverse=True) and ranks[0] > 0
    assert "consistent" not in [result.verdict for result in leaky[1:]]
    # A correct run's power is measured, with a standard error of up to 0.1 here, so it gets two.
    again = (ROUTES[name](1, seed) for seed in [1])
    most = max(result.detectable_noise_ratio for result in leaky)
    assert any(most <= r.detectable_noise_ratio + 0.2 for r in itertools.chain([correct], again))
