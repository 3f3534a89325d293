import numpy as np
import pytest
from scipy import stats

from lightning_unlearn.accounting.sharding import expected_cost, stage_steps
from lightning_unlearn.data.ids import as_ids
from lightning_unlearn.errors import UnlearningError
from lightning_unlearn.methods.sharded.placement import check_likelihood, place
from lightning_unlearn.methods.sharded.recipe import Budget


def cells(ids, seed=0, likelihood=None):
    shards, slices = place(as_ids(ids), 8, 4, seed, likelihood)
    return shards * 4 + slices


def test_a_place_depends_on_no_other_id():
    ids = ["7", "007", "p17", "exactly8", "exactly8+", "é"]
    assert [cells([name])[0] for name in ids] == cells(ids).tolist() == cells([*ids, "x" * 99])[:-1].tolist()


@pytest.mark.parametrize("form", ["{}", "train/n01440764/n01440764_{}.JPEG"])
def test_ids_spread_evenly_and_anew_for_each_seed(form):
    ids = [form.format(number) for number in range(20_000)]
    assert stats.chisquare(np.bincount(cells(ids), minlength=32)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(cells(ids) * 32 + cells(ids, seed=1), minlength=1024)).pvalue > 1e-3


def test_likely_leavers_go_last_and_move_nobody_else():
    ids = np.arange(3000)
    table = dict.fromkeys(range(1000), 0.8) | dict.fromkeys(map(str, range(1000, 2000)), 0.5) | {0: 1, "unknown": 1}
    plain, skewed = cells(ids), cells(ids, likelihood=table)
    assert set(skewed[:1000] % 4) == {3}
    assert set(skewed[1000:2000] % 4) == {2, 3}
    assert (skewed[2000:] == plain[2000:]).all()
    assert (skewed // 4 == plain // 4).all()
    assert (cells(ids, likelihood=lambda name: table.get(name, table.get(int(name), 0))) == skewed).all()


@pytest.mark.parametrize("wrong", [1.5, -0.1, float("nan"), "high", None])
def test_a_likelihood_is_a_number_from_0_to_1(wrong):
    with pytest.raises(ValueError, match="for the id 'p1'"):
        check_likelihood({"p1": wrong})
    with pytest.raises(UnlearningError, match="does not for 'p1'"):
        cells(["p0", "p1"], likelihood=lambda name: wrong if name == "p1" else 0)


@pytest.mark.parametrize("size", [1, 5, 24])
def test_the_expected_cost_is_the_mean_over_real_placements(size):
    requests = cells(np.arange(4000 * size)).reshape(4000, size)
    touched = np.zeros((4000, 32), bool)
    np.put_along_axis(touched, requests, True, axis=1)
    replayed = np.maximum.accumulate(touched.reshape(4000, 8, 4), axis=2)
    assert (replayed @ [1, 2, 3, 4]).mean() / 10 == pytest.approx(expected_cost(8, 4, size), rel=0.02)


def test_one_id_costs_what_the_paper_says():
    assert expected_cost(20, 50) == pytest.approx((2 / 3 + 1 / 150) / 20)


def test_the_stages_together_spend_the_trainers_budget():
    assert sum(stage_steps(2500 * stage, 100, 5, 4) for stage in (1, 2, 3, 4)) == 5 * 10_000 // 100
    by_steps = Budget(-1, 8000, 1.0, 100, 1, None, None)
    for rows in (3, 10_000):
        assert 8 * sum(by_steps.schedule(rows, stage, 8, 4).steps for stage in range(4)) == 8000
