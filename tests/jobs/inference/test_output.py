"""CSV output keeps every cell, and no cell runs as a spreadsheet formula."""

import csv
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.inference.output import to_csv_fields


def read_back(cell):
    line = f"{to_csv_fields(pa.array([cell], pa.string()))[0]},end\n"
    ((field, _),) = csv.reader(io.StringIO(line, newline=""))
    return field


@pytest.mark.parametrize(
    "cell", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-1\n=2", "-e5", "--1"]
)
def test_a_formula_stays_text(cell):
    assert read_back(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "-0.5", "-1e-07", "+3", "-1,5", "-12%", "-", "a=b", ""])
def test_a_number_stays_a_number(cell):
    assert read_back(cell) == cell


@given(st.text("a1\"',;=-\t\r\n é"))
def test_any_cell_survives_the_trip(cell):
    field = read_back(cell)
    assert field in (cell, f"'{cell}") and not field.lstrip().startswith("=")
