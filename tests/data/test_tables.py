"""Tables in CSV and Parquet files."""

import numpy as np
import pytest

from straightflow import StraightflowError
from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.data import read_data, read_matching_data

TABLE = [[1.5, -2000], [0.25, 3], [7, 4]]
BODY = "1.5,-2000\n0.25,3\n7,4\n"
FLOAT_ROWS = "".join(
    f"{a:.4f},{b:.4f},{c:.4f}\n" for a, b, c in np.random.default_rng(0).random((50, 3))
)
SPECS = (
    ColumnSpec(name="time"),
    ColumnSpec(name="city", categories=("NA", "Oslo")),
    ColumnSpec(name="paid", categories=("False", "True")),
)
MIXED_COLUMNS = {
    "time": [1700000001, 2**53, 3],
    "city": ["Oslo", "NA", "Oslo"],
    "paid": [True, False, False],
}
MIXED_FILES = {
    "a.parquet": MIXED_COLUMNS,
    "a.csv": f"time,city,paid\n1700000001,Oslo,True\n{2**53},NA,FALSE\n3,Oslo,False\n",
}


@pytest.fixture
def read_csv(write_files):
    return lambda text, **options: read_data(
        write_files({"a.csv": text}) / "a.csv", DataConfig(**options)
    )


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,-2000\n0.25,3\n7,4",
        '\ufeff"x","y"\r\n"1.5",-2e3\r\n\r\n 0.25 , 3\r\n7,4\r\n,\r\n',
        "x;y\n1,5;-2000\n0,25;3\n7;4\n",
        "sep=;\nx;y\n1,5;-2.000,0\n0,25;3\n7;4\n",
        "x\ty\n1.5\t−2 000\n0.25\t3\n7\t4\n",
        "Trial of 3 May,\n,\nx,y\n" + BODY,
        "Trial results,May 2024\nx,y\n" + BODY,
        "Trial,Oslo\n\nx,y\n" + BODY,
        "Exported,2024\nx,y\n" + BODY,
        "# x,y\n" + BODY,
        "x,y\nmm,\n" + BODY,
        "x,y\nmm,m/s\n" + BODY,
        ",x,y\n0,1.5,-2000\n1,0.25,3\n2,7,4\n",
        "x,y,\n1.5,-2000,\n0.25,3,\n7,4,\n",
        "x,Label,y\n1.5,a,-2000\n0.25,b,3\n7,a,4\n",
    ],
)
def test_a_table_as_users_save_it(read_csv, text):
    data = read_csv(text)
    assert (data.values.tolist(), data.columns) == (TABLE, ("x", "y"))


def test_a_header_is_optional(read_csv):
    assert read_csv("0,1\n" + BODY).values.tolist() == TABLE
    data = read_csv(BODY)
    assert (data.values.tolist(), data.column_specs) == (TABLE, (ColumnSpec(name=None),) * 2)
    for first_row in ("0,0,0", "0.1,0.2,0.3", "999999,0.5,0.25"):
        assert len(read_csv(f"{first_row}\n{FLOAT_ROWS}")) == 51
    assert read_csv("a,1.5\nb,2\na,3\nb,4\n").values[:, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "header", ["area,2019,2020", "400,410,420", "400.5,410.2,433.1", "0,1,2", "2021,2020,2019"]
)
def test_a_header_of_numbers(read_csv, header):
    data = read_csv(f"{header}\n{FLOAT_ROWS}")
    assert (len(data), data.columns) == (50, tuple(header.split(",")))


@pytest.mark.parametrize("text", ["x\n1,5\n2,25\n3,0\n", "1,5\n2,25\n3\n", 'x\n"1,5"\n"2,25"\n3\n'])
def test_one_column_with_decimal_commas(read_csv, text):
    assert read_csv(text).values.tolist() == [[1.5], [2.25], [3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n1,2\n3,\n", "Line 3.*'y'"),
        ("x,y\n1,2\n3,n/a\n", "Line 3.*'n/a'"),
        ("x,y\n1,oops\n" + BODY, "Line 2.*'oops'"),
        ("1.5,oops\n" + BODY, "Line 1.*'oops'"),
        ("x,y\n1,2\n3,4,5\n", "Line 3.*3 cells"),
        ("NA,NA\n" + BODY, "Line 1.*'NA'"),
        ("x,y\nNA,NA\n" + BODY, "Line 2.*'NA'"),
        ("Trial,Oslo\nheight,width\n" + BODY, "could be line 1.*or line 2"),
        ("1,5\n2,25\n", "two columns or one number"),
        ('x,y\n"1,234",2\n', "1,234.*decimals or thousands"),
        ("x;y\n12.500;1\n950;2\n", "12.500.*decimals or thousands"),
        ("x;y\n12.500;0.5\n950;2\n", "12.500.*decimals or thousands"),
        ("x;y\n1,5;1.234\n", "1.234"),
        ("x,y\n$5,1\n$5,2\n", r"Line 2.*'\$5'"),
        (f"x,y\n{2**53 + 1},2\n", "exactly"),
        ("name,y\nann,2\nbo,3\n", "'name'.*--key"),
        ("city,y\na,1\na,2\nTotal,3\n", "Line 4.*summary"),
        ("2019,2020,2021\n" + "5,4000,70\n3000,9,5000\n" * 5, "header of numbers"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_ambiguous_or_invalid_table_is_refused_by_its_cause(read_csv, content, message):
    with pytest.raises(StraightflowError, match=message):
        read_csv(content)


def test_key_selects_and_orders_columns(read_csv):
    data = read_csv('who,"é, m",k\nann,1000.5,7\nbo,1001.5,8\n', key='k,"é, m"')
    assert (data.columns, data.values.tolist()) == (("k", "é, m"), [[7, 1000.5], [8, 1001.5]])


def test_a_table_of_only_text(read_csv):
    data = read_csv("color,doors\n" + "red,2\nblue,5more\nred,4\n" * 5)
    assert [spec.categories for spec in data.column_specs] == [("blue", "red"), ("2", "4", "5more")]
    assert len(data) == 15


@pytest.mark.parametrize("name", MIXED_FILES)
def test_categories_are_codes_and_integers_are_exact(write_files, name):
    data = read_data(write_files(MIXED_FILES) / name)
    assert data.column_specs == SPECS
    assert data.values.tolist() == [[1700000001, 1, 1], [2**53, 0, 0], [3, 1, 0]]


@pytest.mark.parametrize("name", MIXED_FILES)
def test_matching_uses_column_names_and_the_given_codes(write_files, name):
    def read_columns(*specs):
        path = write_files(MIXED_FILES) / name
        return read_matching_data(path, DataConfig(), False, (len(specs),), "m", column_specs=specs)

    city = ColumnSpec(name="city", categories=("Oslo", "Lima", "NA"))
    assert read_columns(city, SPECS[0]).values.tolist() == [[0, 1700000001], [2, 2**53], [0, 3]]
    with pytest.raises(StraightflowError, match="lacks 'age'"):
        read_columns(ColumnSpec(name="age"))
    with pytest.raises(StraightflowError, match="'NA' in the column 'city'"):
        read_columns(ColumnSpec(name="city", categories=("Oslo",)))


def test_invisible_differences_do_not_split_a_category(read_csv):
    data = read_csv("city\nSão Paulo\nSão Paulo\nSa\u0303o\u00a0Paulo\nOslo\n")
    assert data.column_specs[0].categories == ("Oslo", "São Paulo")
    assert data.values[:, 0].tolist() == [1, 1, 1, 0]


def test_a_table_past_the_column_limit_is_refused(read_csv):
    with pytest.raises(StraightflowError, match="70,000 values"):
        read_csv(",".join(["1.5"] * 70_000))
