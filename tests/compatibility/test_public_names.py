"""What users script against stays as it was released. `make pin` adds new names to public_names.txt."""

import pytest

from support.compatibility import PublicNames, find_breaking_changes, read_pins


@pytest.fixture(scope="module")
def names():
    return PublicNames()


def test_no_released_name_is_gone_or_changed(names):
    changes = find_breaking_changes(read_pins(), names)
    assert not changes, "\n".join(changes)


def test_a_removed_flag_a_changed_default_and_a_new_required_key_are_noticed(names):
    lost = {"evenkeel run: --fast", "job.train: batch_size = 7", 'job.engine: may be "gloo"'}
    assert find_breaking_changes((names.all - {"job.data: train"}) | lost, names) == [
        *(f"gone or changed: {line}" for line in sorted(lost)),
        "newly required: job.data: train",
    ]
