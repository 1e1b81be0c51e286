"""What users script against stays as it was released. `make pin` adds new names to public_names.txt."""

import pytest

from support.compatibility import Names, broken, pinned


@pytest.fixture(scope="module")
def names():
    return Names()


def test_no_released_name_is_gone_or_changed(names):
    assert not broken(pinned(), names), "\n".join(broken(pinned(), names))


def test_a_lost_flag_another_default_and_a_new_demand_would_be_noticed(names):
    lost = {"evenkeel run: --fast", "job.train: batch_size = 7", 'job.engine: may be "gloo"'}
    assert broken((names.all - {"job.data: train"}) | lost, names) == [
        *(f"gone or changed: {line}" for line in sorted(lost)),
        "newly required: job.data: train",
    ]
