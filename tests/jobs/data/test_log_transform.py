import numpy as np

from support.data import cells, prepared, write_csv


def test_no_number_becomes_infinite_under_the_log(tmp_path):
    values = [-3e38, -1, -1e-40, 0, 1, 3e38]
    write_csv(tmp_path / "rows.csv", {"x": values, "label": [0, 1] * 3})
    data = prepared(tmp_path, {"x": {"kind": "number", "normalize": "log"}})
    found = cells(data, "x")
    assert not data.invalid_rows and np.isfinite(found).all()
    assert found == sorted(found) and found[0] < found[1] < found[3] < found[4] < found[5]
