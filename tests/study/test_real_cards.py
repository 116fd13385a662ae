"""The model is scored on what it was not fitted to, and what is published is today's score."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

from loopcost import shipped
from loopcost.codegen import constants, roofline
from loopcost.measure import store
from loopcost.study.analysis import real_cards
from publishing import fitting


@cache
def counted():
    return fitting.with_counts(store.read_runs(*shipped.published_runs()))


def test_the_published_constants_and_scores_are_those_of_todays_model():
    left_out, published = fitting.left_out(counted()), json.loads(shipped.MODEL.read_bytes())
    pd.testing.assert_frame_equal(left_out, pd.read_csv(shipped.LEFT_OUT), rtol=0.01)
    today = fitting.model(counted(), left_out)
    flat = [pd.json_normalize(one).iloc[0].sort_index() for one in (today, published)]
    assert np.hstack(flat[0]) == pytest.approx(np.hstack(flat[1]), rel=0.01), "run `make publish`"


def test_a_fit_finds_the_constants_that_made_the_times():
    true = constants.Constants(30e-6, 4e-6, 3e-6, 1e-6, bandwidth_share=0.9, arithmetic_share=0.5)
    rows = counted()
    counts = zip(rows.kernel_table, rows.graph_launches, rows.host_waits, strict=True)
    found = fitting.fit(rows.assign(seconds=[roofline.predict_call(*c, true)[0] for c in counts]))
    for name in fitting.START:
        assert getattr(found, name) == pytest.approx(getattr(true, name), rel=0.1), name


def test_an_origins_own_times_do_not_move_its_predictions():
    rows = counted().query("origin.str.contains('uvadlc|toylib|experiments')")
    is_own = rows.origin.str.contains("uvadlc")
    before = fitting.left_out(rows).predicted_s
    after = fitting.left_out(rows.assign(seconds=rows.seconds.mask(is_own, 3 * rows.seconds)))
    assert after.predicted_s[is_own].equals(before[is_own])
    assert (after.predicted_s[~is_own] > before[~is_own]).any()


def test_a_row_that_has_not_been_compiled_is_an_error_and_is_not_dropped():
    with pytest.raises(ValueError, match=r"measure benchmarks/real_cards\.py"):
        fitting.with_counts([])


def test_a_pair_is_wrong_only_if_it_was_reported_clearly_apart():
    rows = pd.DataFrame(
        [("a", 1.0, 1.0), ("b", 1.05, 0.9), ("c", 2.0, 0.95)],
        columns=["variant", "seconds", "predicted_s"],
    )
    assert list(real_cards.pairs(rows.assign(case="one")).is_wrong) == [False, True, False]


def test_every_reported_row_has_its_credit_and_every_blind_prediction_its_range():
    rows, blind = real_cards.reported(), pd.read_csv(shipped.PREDICTIONS)
    assert rows.url.str.startswith("https://").all() and (rows[["origin", "jax"]] != "").all(
        axis=None
    )
    assert ((blind.low_s < blind.predicted_s) & (blind.predicted_s < blind.high_s)).all()


def test_a_cards_measured_constants_predict_its_reported_times_as_well_as_a_fit_to_those():
    errors = fitting.with_measured_constants(counted()).query("card == 'H100'")
    fitted, used, _ = errors.itertuples()
    assert "used" in used.constants and fitted.times > 10
    assert used.median < 1.03 * fitted.median and used.worst < 1.03 * fitted.worst
