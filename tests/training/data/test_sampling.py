import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve_training.data.negatives import load_negatives
from lungserve_training.data.sampling import compute_source_balanced_weights, get_site_masks
from lungserve_training.errors import TrainingError

cell_sizes = st.lists(st.tuples(st.integers(10, 60), st.integers(10, 60)), min_size=1, max_size=7)


def make_columns(sizes):
    """Return sites, sides and patients for a `(negatives, positives)` count per site."""
    rows = [
        (f"site-{site}", side)
        for site, counts in enumerate(sizes)
        for side, count in enumerate(counts)
        for _ in range(count)
    ]
    sites, sides = map(np.array, zip(*rows, strict=True))
    return sites, sides, np.arange(len(rows))


@given(cell_sizes)
def test_source_does_not_predict_sampled_side(sizes):
    sources, sides, patients = make_columns(sizes)
    weights = compute_source_balanced_weights(sources, sides, patients, 0.3)
    assert weights.sum() == pytest.approx(1)
    for source in set(sources):
        mask = sources == source
        assert np.average(sides[mask], weights=weights[mask]) == pytest.approx(0.5)


def test_one_sided_source_is_downweighted():
    sources, sides, patients = make_columns([(50, 50), (0, 100)])
    weights = compute_source_balanced_weights(sources, sides, patients, 0.25)
    assert weights[sides == 1].sum() == pytest.approx(0.5)
    assert weights[sources == "site-1"].sum() == pytest.approx(0.5 / 3)


@given(cell_sizes)
def test_each_site_is_held_out_whole_and_once(sizes):
    sites, sides, patients = make_columns(sizes)
    masks = get_site_masks(sites, sides, patients, by_class=False)
    assert len(masks) == (min(len(sizes), 5) if len(sizes) >= 3 else 0)
    if masks:
        assert (np.sum(masks, axis=0) == 1).all()
        assert not any(set(sites[mask]) & set(sites[~mask]) for mask in masks)


def test_class_from_one_site_prevents_calibration_by_site():
    assert get_site_masks(*make_columns([(20, 20), (20, 0), (20, 0)]), by_class=False) == []


@pytest.mark.parametrize(
    ("row", "message"), [("a.png,mri", "needs at least 5"), ("b.png,mri", "line 2.*not a file")]
)
def test_invalid_negatives_are_reported(tmp_path, row, message):
    (tmp_path / "a.png").touch()
    (tmp_path / "negatives.csv").write_text(f"path,label\n{row}\n")
    with pytest.raises(TrainingError, match=message):
        load_negatives(tmp_path / "negatives.csv")
