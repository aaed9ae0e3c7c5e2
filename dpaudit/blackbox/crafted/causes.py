"""Which failed probe names the cause. One fault can fail several, and the first rule decides."""

from collections.abc import Callable, Sequence

from dpaudit.estimators import auc
from dpaudit.verdicts.tests import AttackTest, Test

_GENERAL = 0.6  # A fault is a general one if the first probe has this much of the best separation.


def ranked(
    tests: Sequence[Test], first: AttackTest, is_unclipped: bool, has_its_noise: bool
) -> list[Test]:
    """`first` is the probe of the noise as a whole. `has_its_noise` is the gauge's finding."""

    def is_narrow(test: Test) -> bool:
        return isinstance(test, AttackTest) and test is not first

    rules: list[Callable[[Test], bool]] = [
        lambda test: test.name == "buffers",
        lambda test: test.name == "outlier",
        lambda test: test.name == "gauge" and is_unclipped,
        lambda test: test is first and is_unclipped,
        lambda test: is_narrow(test) and has_its_noise,
        lambda test: is_narrow(test) and _GENERAL * _separation(test) > _separation(first),
        lambda test: test.name == "gauge",
        lambda test: test is first and not has_its_noise,
        is_narrow,
        lambda test: True,
    ]
    strongest = sorted(tests, key=lambda test: -_separation(test))
    return sorted(strongest, key=lambda test: [rule(test) for rule in rules].index(True))


def _separation(test: Test) -> float:
    return min(3, auc.separation(test.sample.ranking.auc)) if isinstance(test, AttackTest) else 0
