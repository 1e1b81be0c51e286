"""What a run hands on as the usual, after a finding that was waived or was not."""

import json

import numpy as np
import pytest

from evenkeel.monitor.common.errors import InputError
from support.findings import Chain, changed, day, log, named

CENTS = changed("price", lambda prices: 100 * prices)
PREFIX = changed("item", lambda ids: np.char.add("sku-", ids))
WAIVE = {"waive": {"kind": "scale", "column": "price"}}


@pytest.fixture
def chain(tmp_path):
    chain = Chain(tmp_path)
    chain.next(day(1))
    return chain


def test_a_finding_comes_back_until_it_is_fixed(chain):
    assert named(chain.next(day(2, CENTS))) == named(chain.next(day(3, CENTS))) == [("scale", "price", "00")]
    assert not chain.next(day(4)).findings


def test_a_waived_change_that_lasts_becomes_the_usual(chain):
    assert [own.waived for own in chain.next(day(2, CENTS, range(3, 6)), accept=WAIVE).findings] == [True]
    assert not chain.next(day(3, CENTS)).findings
    assert named(chain.next(day(4))) == [("scale", "price", "00")]


def test_a_waived_file_does_not_become_the_usual(chain):
    assert chain.next(day(2, CENTS, [2]), accept=WAIVE).findings
    assert named(chain.next(day(3, CENTS, [2]))) == [("scale", "price", "02")]


def test_a_bad_file_of_a_first_run_does_not_become_the_usual(tmp_path):
    chain = Chain(tmp_path)
    assert (
        named(chain.next(day(1, CENTS, [2])))
        == named(chain.next(day(2, CENTS, [2])))
        == [("scale", "price", "02")]
    )


def test_the_old_ids_stay_known_after_a_day_of_wrong_ones(chain):
    assert named(chain.next(day(2, PREFIX))) == [("unknown_ids", "item", "00")]
    assert not chain.next(day(3)).findings


def test_new_ids_are_held_to_the_rate_that_the_chain_has_shown(chain):
    def replaced(number, share):
        return day(
            number,
            changed(
                "item", lambda ids: [f"{number}{own}" if int(own[1:]) < 200 * share else own for own in ids]
            ),
        )

    assert not chain.next(replaced(2, 0.05)).findings and not chain.next(replaced(3, 0.05)).findings
    assert named(chain.next(replaced(4, 0.6))) == [("unknown_ids", "item", "00")]


@pytest.mark.parametrize(
    ("waiver", "is_waived"),
    [
        ("scale", True),
        ({"column": "price"}, True),
        ({"file": "0[45].parquet"}, True),
        ({"file": "04.parquet"}, False),
        ({"kind": "scale", "column": "age"}, False),
        ("missing", False),
    ],
)
def test_what_a_waiver_covers(tmp_path, waiver, is_waived):
    report = Chain(tmp_path).check(day(1, CENTS, [4, 5], rows=200), accept={"waive": waiver})
    assert [own.waived for own in report.findings] == [is_waived]


@pytest.mark.parametrize(
    ("column", "advice"), [("prise", "Did you mean 'price'"), ("cost", "That is a feature.*'price'")]
)
def test_a_waiver_of_a_column_that_is_not_read_is_refused(tmp_path, column, advice):
    chain = Chain(tmp_path, {"cost": {"kind": "number", "column": "price"}})
    with pytest.raises(InputError, match=f"accept.waive.1.column.*{advice}"):
        chain.check(day(1, size=1, rows=100), accept={"waive": [{"column": "label"}, {"column": column}]})


def test_a_waived_stale_file_does_not_make_stale_files_usual(tmp_path):
    chain = Chain(tmp_path)
    chain.next([log(0), log(1)])
    chain.next([log(2), log(3)])
    assert [own.waived for own in chain.next([log(2), log(4)], accept={"waive": "duplicates"}).findings] == [
        True
    ]
    assert named(chain.next([log(4), log(5)])) == [("duplicates", None, "00")]


def test_labels_of_other_rows_are_named_until_they_are_fixed_and_the_fix_is_no_leak(tmp_path):
    def labels_of(number, step):
        own = log(number, 6000)
        return [own | {"dwell": own["dwell"] + 4 * own["label"], "label": own["label"][::step]}]

    chain = Chain(tmp_path)
    chain.next(labels_of(1, 1))
    for number in (2, 3):
        assert named(chain.next(labels_of(number, -1))) == [("distribution", "label", "00")]
    assert not chain.next(labels_of(4, 1)).findings


def test_a_parent_without_a_profile_still_shows_another_unit(chain):
    (chain.runs[0] / "features" / "profile.json").unlink()
    report = chain.next(day(2, CENTS))
    assert named(report) == [("scale", "price", "00")] and "no data profile" in report.notices[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [({"format": 99}, "Upgrade Evenkeel"), ({"format": 1, "reference": 1}, "is damaged")],
)
def test_a_profile_that_cannot_be_read_is_refused(chain, content, message):
    (chain.runs[0] / "features" / "profile.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"profile.json.*{message}"):
        chain.next(day(2))
