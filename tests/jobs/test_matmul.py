import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from evenkeel.jobs import matmul


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(matmul, "_threads", 1)
    monkeypatch.setattr(matmul, "_pool", None)
    with threadpool_limits():
        matmul.set_threads(3)
        yield


@pytest.mark.parametrize("shape", [(1000, 130, 100), (50, 700, 601), (3, 4, 5), (0, 4, 5), (4, 0, 5)])
def test_a_product_on_threads_is_numpys(three_threads, shape):
    random, (rows, inner, columns) = np.random.default_rng(0), shape
    left, right = random.random((inner, rows), np.float32).T, random.random((inner, columns), np.float32)
    np.testing.assert_allclose(matmul.matmul(left, right), left @ right, rtol=1e-5)
    assert {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"} == {1}


def test_an_overflow_on_another_thread_is_a_value_and_no_warning(three_threads):
    huge = np.full((400, 400), 1e30, np.float32)
    with warnings.catch_warnings(action="error"):
        assert np.isinf(matmul.matmul(huge, huge)).all()
