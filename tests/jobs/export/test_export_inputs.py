"""How an export names its inputs and reads the ids in them."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.parsing import canonicalize_ids
from evenkeel.jobs.export.ids import build_id_canonicalizer
from evenkeel.jobs.export.raw_features import input_names


@pytest.fixture(scope="module")
def canonical():
    return build_id_canonicalizer()


PIECES = [*" \t\x1f\u00a0\u3000-07.é", ".0", "NA", "n/a", "True", "FALSE", "\\N", "x", "\u212b", "\u0958"]
PIECES += ["e\u0301", "e\u0323\u0302", "\u00ea\u0323", "\u1112\u1161\u11ab", "q\u0307", "\u304b\u3099"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), min_size=1, max_size=30))
def test_the_export_spells_ids_as_training_does(canonical, ids):
    expected = canonicalize_ids(pa.array(ids), strip_zeros=False)[0].fill_null("").to_pylist()
    assert [own.decode() for own in canonical(ids).numpy()] == expected


def test_every_feature_gets_an_input_name_of_its_own():
    names = input_names(["a b", "a_b", "a:b", "1st", "class", "userId", "größe"])
    assert names == {
        "a_b": "a_b",
        "userId": "userId",
        "a b": "a_b_",
        "a:b": "a_b__",
        "1st": "x1st",
        "class": "class_",
        "größe": "gr__e",
    }
