"""Intervals and comparisons, on samples drawn with a known truth."""

import random

import numpy as np
import pytest

from loopcost.measure import timing
from loopcost.measure.bench import Bench, Entry
from loopcost.measure.program import Program
from loopcost.measure.statistics import paired_ratio


@pytest.mark.parametrize("rounds", [8, 40])
def test_intervals_cover_the_truth_despite_drift_and_outliers(rounds):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        drift = rng.lognormal(0, 0.5, rounds)
        a, b = (
            drift
            * rng.lognormal(0, 0.03, (2, rounds))
            * np.where(rng.random((2, rounds)) < 0.05, 3, 1)
        )
        ratio = paired_ratio((1.05 * a, b))
        covered.append(ratio.low < 1.05 < ratio.high)
    assert 0.93 <= np.mean(covered) < 1


def test_processes_that_disagree_widen_the_interval():
    ones = np.ones(20)
    ratio = paired_ratio((0.9 * ones, ones), (ones, ones), (1.2 * ones, ones))
    assert ratio.low < 0.95 and ratio.high > 1.1


def test_every_round_takes_each_variant_once_in_a_new_order():
    order = []
    timing.interleave(
        {name: lambda name=name: order.append(name) for name in "abc"}, 30, random.Random(0)
    )
    rounds = {"".join(order[i : i + 3]) for i in range(0, 90, 3)}
    assert len(rounds) == 6 and all(sorted(names) == ["a", "b", "c"] for names in rounds)


def test_a_cold_first_call_biases_neither_calibration_nor_samples(monkeypatch):
    clock, costs = [0.0], []

    def executable():
        clock[0] += costs.pop() if costs else 2**-10

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    program = Program(executable, (), 0, 0, 0, 0, digest="")
    costs.append(0.01)
    calls = program.calibrate(0.01)
    costs.append(0.01)
    assert (calls, program.sample(calls)) == (5, pytest.approx(2**-10))


def test_a_comparison_whose_control_fails_is_sampled_again(monkeypatch):
    drifts = [1.0, 1.5]

    def sample(self, labels, rounds):
        drift, self._calls = drifts.pop(), dict.fromkeys(labels, 1)
        return {label: [drift if label == "A/A" else 1.0] * rounds for label in labels}

    monkeypatch.setattr(Bench, "sample", sample)
    records = Bench(timing.Effort(0, 8, 8)).compare({"a": Entry(abs, (1.0,), lambda _: {})})
    assert not drifts and records[-1].samples_s == [1.0] * 8


@pytest.mark.parametrize(("allowed_s", "is_narrow"), [(1e4, True), (20, False)])
def test_a_noisy_pilot_is_followed_by_rounds_for_as_long_as_is_allowed(
    monkeypatch, allowed_s, is_narrow
):
    rng, clock = np.random.default_rng(0), [0.0]

    def sample(self, labels, rounds):
        clock[0] += rounds
        self._calls = dict.fromkeys(labels, 1)
        return {label: list(rng.lognormal(0, 0.2, rounds)) for label in labels}

    monkeypatch.setattr(Bench, "sample", sample)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    entry = Entry(abs, (1.0,), lambda _: {})
    a, b, _ = Bench(timing.Effort(0, 8, 8, allowed_s)).compare({"a": entry, "b": entry})
    ratio = paired_ratio((b.samples_s, a.samples_s))
    assert (max(ratio.high / ratio.value - 1, 1 - ratio.low / ratio.value) <= 0.05) == is_narrow
    assert 8 < len(a.samples_s) <= (1000 if is_narrow else 28)
