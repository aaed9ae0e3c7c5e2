"""The weights of an anytime audit's interim analyses."""

from dpaudit.estimators import alpha_spending


def test_the_looks_never_spend_more_than_the_level():
    assert 0.99 < sum(share for _, share in alpha_spending.interim_analyses(10**30)) <= 1
