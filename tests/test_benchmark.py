import pytest

from tools.benchmark import MISSED, sampled


def test_the_interval_is_the_sign_tests():
    figure = sampled("", range(1, 101), [1] * 100)
    assert (figure.ratio, figure.interval) == (50.5, (40, 61))


@pytest.mark.parametrize(
    ("target", "verdict"), [(8, "met"), (7, "within the noise"), (2, "within the noise"), (1, MISSED)]
)
def test_a_target_is_decided_only_outside_the_interval(target, verdict):
    assert sampled("", range(1, 10), [1] * 9, target).verdict == verdict
