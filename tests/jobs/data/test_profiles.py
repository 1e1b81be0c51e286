"""Profiles agree with exact computations, and do not depend on how the rows are cut into parts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.profiles.hash_sample import SAMPLE_SIZE, HashSample
from evenkeel.jobs.data.profiles.label_auc import LabelSample
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.profile import ColumnProfile, Profile, merge_profiles
from support.findings import Chain, day, log

QUICK = settings(max_examples=40, deadline=None, derandomize=True)


def numbers(values):
    return Numbers.of(np.asarray(values, np.float32), np.arange(len(values)) + 1)


@QUICK
@given(st.lists(st.lists(st.floats(-1e6, 1e6, width=32) | st.just(0.0), min_size=1), min_size=1, max_size=5))
def test_merged_numbers_have_the_exact_moments_and_extremes(parts):
    merged, values = Numbers.merged(list(map(numbers, parts))), np.concatenate(parts)
    assert (merged.count, merged.zeros) == (len(values), np.sum(values == 0))
    assert (merged.low, merged.high) == (values.min(), values.max())
    assert merged.mean == pytest.approx(values.mean(), abs=1e-6)
    assert merged.variance == pytest.approx(values.var(), rel=1e-6, abs=1e-3)
    assert merged.quantile(0.5) == np.quantile(values, 0.5, method="inverted_cdf")


@QUICK
@given(st.integers(0, 2**32 - 1), st.integers(1, 30_000), st.integers(1, 6))
def test_a_hash_sample_does_not_depend_on_the_parts(seed, distinct, parts):
    values = np.random.default_rng(seed).integers(distinct, size=20_000)
    whole = HashSample.of(hash_integers(values, 0))
    merged = HashSample.merged(
        [HashSample.of(hash_integers(own, 0)) for own in np.array_split(values, parts)]
    )
    assert merged.model_dump() == whole.model_dump()
    exact = len(np.unique(values))
    assert whole.distinct == (exact if exact <= SAMPLE_SIZE else pytest.approx(exact, rel=0.06))


def test_samples_of_sets_of_unlike_size_show_their_overlap():
    known, today = (
        HashSample.of(hash_integers(own, 0)) for own in (np.arange(400_000), np.arange(380_000, 460_000))
    )
    shared, compared = today.overlap(known)
    assert compared > 500 and shared / compared == pytest.approx(0.25, abs=0.05)


def test_quantiles_stay_right_through_thousands_of_merges():
    rng = np.random.default_rng(0)
    parts = [rng.lognormal(number / 1000, 1, 40) for number in range(1500)]
    profiles = (Profile(columns={"x": ColumnProfile(rows=40, numbers=numbers(own))}) for own in parts)
    merged, values = merge_profiles(profiles).columns["x"].numbers, np.concatenate(parts)
    for share in (0.05, 0.5, 0.95):
        assert np.mean(values <= merged.quantile(share)) == pytest.approx(share, abs=0.01)


def test_the_distance_is_kolmogorov_smirnov_also_with_many_zeros():
    rng = np.random.default_rng(0)
    one, other = (
        rng.normal(mean, 1, 50_000) * (rng.random(50_000) < share) for mean, share in ((0, 0.3), (1, 0.5))
    )
    assert numbers(one).distance(numbers(other)) == pytest.approx(ks_2samp(one, other).statistic, abs=0.02)


def test_a_sample_is_not_misled_by_a_period_in_the_rows():
    assert numbers(np.tile([1, 2, 3, 4], 16_384)).cdf(np.array([1, 2, 3])) == pytest.approx(
        [0.25, 0.5, 0.75], abs=0.02
    )


def test_how_well_a_column_predicts_the_label():
    rng = np.random.default_rng(0)
    labels, noise, rows = rng.random(60_000) < 0.03, rng.normal(size=60_000), np.arange(60_000)
    sample = LabelSample(labels, ~labels, hash_integers(rows, 0))
    assert sample.auc_of_numbers(noise + labels) == pytest.approx(
        roc_auc_score(labels, noise + labels), abs=0.02
    )
    assert sample.auc_of_numbers(noise) == pytest.approx(0.5, abs=0.03)
    assert sample.auc_of_numbers(np.where(labels, noise, np.nan)) == 1
    assert sample.auc_of_numbers(np.where(labels, 2, 1 + 2 * (noise > 0))) == 1
    assert sample.auc_of_codes(rows) == pytest.approx(0.5, abs=0.01)
    copies = LabelSample(
        np.tile(labels[:2000], 2), np.tile(~labels[:2000], 2), hash_integers(rows[:4000] % 2000, 0)
    )
    assert copies.auc_of_codes(rows[:4000] % 2000) == pytest.approx(0.5, abs=0.01)


def test_the_profile_by_file_and_in_all(tmp_path):
    first = {
        "item": ["a", "a", "b", None],
        "tags": ["x y z", "x", "", "y"],
        "v1": [1, 2, 3, None],
        "v2": [10, 10, 10, 10],
        "label": [1, 0, 0, 0],
    }
    second = {name: values[:1] * 2 for name, values in first.items()}
    features = {"item": "id", "tags": "ids", "v": {"kind": "numbers", "columns": ["v1", "v2"]}}
    train = Chain(tmp_path, features).check([first, second], validation=0).profile()["train"]
    assert (train["rows"], train["label_rate"], train["repeated_share"]) == (6, 0.5, pytest.approx(2 / 6))
    assert [(own["rows"], own["label_rate"], own["repeated_share"]) for own in train["files"]] == [
        (4, 0.25, 0),
        (2, 1, 0.5),
    ]
    item, tags, v1, v2 = (train["columns"][name] for name in ("item", "tags", "v1", "v2"))
    assert (item["missing_share"], item["distinct"]) == (1 / 6, 2)
    assert item["most_frequent"] == [{"id": "a", "share": 0.8}, {"id": "b", "share": 0.2}]
    assert (tags["missing_share"], tags["list_lengths"]["max"], tags["list_lengths"]["mean"]) == (
        1 / 6,
        3,
        2.2,
    )
    assert (v1["missing_share"], v1["mean"], v1["quantiles"]["p50"], v1["max"], v2["std"]) == (
        1 / 6,
        1.6,
        1,
        3,
        0,
    )
    assert train["files"][0]["columns"]["v1"]["missing_share"] == 0.25


def test_a_profile_does_not_grow_with_the_rows(tmp_path):
    def stored_bytes(rows):
        columns = log(0, rows) | {"user": np.arange(rows)}
        (file,) = Chain(tmp_path / str(rows)).check([columns]).data.tables.train.files
        return file.index["sizes"]["profile.json"]

    assert stored_bytes(300_000) < 1.02 * stored_bytes(10_000)


def test_the_figures_of_the_page_and_the_metrics(tmp_path):
    chain = Chain(tmp_path)
    chain.next(day(1))

    def fault(columns):
        return columns | {"item": np.char.add("x", columns["item"]), "age": columns["age"] * np.nan}

    event = chain.next(day(2, fault, range(3, 6))).event("parent")
    assert event.features["age"].missing_ratio == 0.5 and event.features["item"].unknown_ratio == 0.5
    assert event.features["price"].drift < 0.05 and event.features["price"].unknown_ratio is None
    assert [round(file.drift["item"]) for file in event.files] == [0, 0, 0, 1, 1, 1]
    assert [file.label_rate for file in event.files] == [own["label"].mean() for own in day(2)]
