"""Columns mean the same, whichever library holds them and whichever dtype a reader guessed."""

import datetime as dt
import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tnlearn.inputs.columns import Columns

NAN = np.nan
CSV = """size,count,flag,town,day,moment,zip
1.5,3,true,north,1970-01-11,1970-01-02T00:00:00+06:00,02139
,,,,,,
-2,7,false, south,1969-12-31,1970-01-03T12:00:00Z,10001
"""
EXPECTED = [[1.5, 3, 1, 0, 10, 0.75, 0], [NAN] * 7, [-2, 7, 0, 1, -1, 2.5, 1]]


def pandas_with_dates():
    frame = pd.read_csv(io.StringIO(CSV), parse_dates=["day"])
    return frame.assign(moment=pd.to_datetime(frame.moment, utc=True).dt.tz_convert("Asia/Tokyo"))


READERS = {
    "pandas": lambda: pd.read_csv(io.StringIO(CSV)),
    "pandas, dates": pandas_with_dates,
    "pandas, nullable": lambda: pandas_with_dates().convert_dtypes(),
    "pandas, objects": lambda: pandas_with_dates().convert_dtypes().astype(object),
    "pandas, categories": lambda: pandas_with_dates().astype("category"),
    "pandas, text": lambda: pd.read_csv(io.StringIO(CSV), dtype=str, keep_default_na=False),
    "polars": lambda: pl.read_csv(io.StringIO(CSV)),
    "polars, dates": lambda: pl.read_csv(io.StringIO(CSV), try_parse_dates=True),
    "polars, text": lambda: pl.read_csv(io.StringIO(CSV), infer_schema=False),
    "polars, categories": lambda: pl.read_csv(io.StringIO(CSV), infer_schema=False).cast(pl.Categorical),
    "rows": lambda: [line.split(",") for line in CSV.splitlines()[1:]],
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_the_same_numbers(reader):
    columns, numbers = Columns.of(READERS["rows"]())
    np.testing.assert_array_equal(numbers, EXPECTED)
    np.testing.assert_array_equal(Columns.from_plain(columns.plain()).read(READERS[reader]()), EXPECTED)
    if "categories" not in reader:
        kinds = [column.kind for column in Columns.of(READERS[reader]())[0].each[:6]]
        assert kinds == ["number", "number", "number", "category", "date", "zoned date"]


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_a_row_alone_is_read_as_in_its_batch(read):
    columns, (header, *lines) = Columns.of(READERS["rows"]())[0], CSV.splitlines()
    alone = [columns.read(read(io.StringIO(f"{header}\n{line}\n")))[0] for line in lines]
    np.testing.assert_array_equal(alone, EXPECTED)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_durations_and_decimals_are_numbers(frame):
    table = frame({"wait": [dt.timedelta(minutes=2), None], "price": [Decimal("1.25"), None]})
    np.testing.assert_array_equal(Columns.of(table)[1], [[120, 1.25], [NAN, NAN]])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.cut([1, 9, NAN], [0, 5, 9]), [0, 1, NAN]),
        ([uuid.UUID(int=2), uuid.UUID(int=1), None], [1, 0, NAN]),
        (pd.PeriodIndex(["1970-01-03", "1970-02-01", None], freq="D"), [2, 31, NAN]),
        (pd.to_timedelta([1.5, -60, None], unit="s"), [1.5, -60, NAN]),
        (pd.to_timedelta([1, 2, None], unit="D"), [86_400, 172_800, NAN]),
        ([dt.time(0, 1), dt.time(10, 0, 5), None], [60, 36_005, NAN]),
        (pd.Series([dt.timedelta(-1, 5), dt.timedelta(0, 0.5), None], dtype=object), [-86_395, 0.5, NAN]),
        (["1970/01/03", "1970/02/01 12:00", None], [2, 31.5, NAN]),
        (["12:01 AM", "20:30", None], [60, 73_800, NAN]),
        (["23:00", "24:00", None], [82_800, 86_400, NAN]),
        (["01:00", "01:00:05", None], [3600, 3605, NAN]),
        (["1970-01-02", "0000-00-00", "Feb 1970"], [1, NAN, 31]),
        (["1/3/1970", "1/13/1970", "3rd Feb. 1970"], [2, 12, 33]),
        (["\N{MINUS SIGN}1.5", "2", "#DIV/0!"], [-1.5, 2, NAN]),
    ],
)
def test_other_cells_are_read_and_survive_a_csv(cells, expected):
    table = pd.DataFrame({"c": cells, "row": range(3)})
    columns, numbers = Columns.of(table)
    np.testing.assert_array_equal(numbers[:, 0], expected)
    np.testing.assert_array_equal(columns.read(pd.read_csv(io.StringIO(table.to_csv(index=False)))), numbers)


MOMENTS = pd.date_range("2023-12-30 02:30", periods=40, freq="155h")


@pytest.mark.parametrize(
    "form",
    [
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%m-%d-%Y %I:%M:%S %p", "%Y.%m.%d", "%Y-%m-%d %I:%M%p"),
        *("%d %b %Y", "%d-%b-%Y", "%B %d, %Y", "%b %Y", "%Y-%m", "%a, %d %b %Y %H:%M:%S +0200"),
    ],
)
def test_dates_as_people_type_them_are_read_as_pandas_reads_them_with_the_format(form):
    typed = pd.DataFrame({"day": MOMENTS.strftime(form)})
    expected = Columns.of(
        pd.DataFrame({"day": pd.to_datetime(typed.day, format=form.replace("+0200", "%z"))})
    )
    columns, numbers = Columns.of(typed)
    np.testing.assert_array_equal(numbers, expected[1])
    again = Columns.from_plain(columns.plain())
    np.testing.assert_array_equal([again.read([[text]])[0] for text in typed.day], numbers)


@pytest.mark.parametrize(
    "cells",
    [
        ["01/03/2024", "01/04/2024", "01/01/2024"],
        ["25/03/2024", "03/26/2024", "01/03/2024"],
        ["25/03/24", "26/03/24"],
        ["24-03-25", "03-26-24", "27.03.24"],
        ["25-Mar-24"],
        ["2024-02-28", "2024-02-30"],
        [*(f"{minutes}:30" for minutes in range(40, 60)), "1:02:03"],
        ["12:10", "1:02:03", "3:45"],
        [f"{weight} kg" for weight in range(40)],
    ],
    ids=lambda cells: cells[-1],
)
def test_a_column_that_could_be_read_in_two_ways_is_refused_unless_it_is_declared_labels(cells):
    with pytest.raises(ValueError, match="column 'c' looks like numbers or dates"):
        Columns.of(pd.DataFrame({"c": cells}))
    assert Columns.of(pd.DataFrame({"c": pd.Categorical(cells)}))[0].each[0].kind == "category"


@pytest.mark.parametrize(
    "cells",
    [
        *(["1.2.10", "1.3.0"], ["1.2.10", "1.3.11"], ["10.0.1904", "10.0.2262"]),  # versions
        *(["2011-12", "2012-13"], ["May", "June"], ["1-5", "6-10"], ["5:95", "10:90", "20:80"]),
        *(["1-2-3"], ["20-45-67", "40-47-84"], ["10-10-10", "20-20-20"], ["40/60/80"]),
        *(["4711-01", "5230-02"], ["1234-56-78"], ["MAR5001", "DEC7002"]),
        ["2008-09", "2009-10", "2010-11"],  # seasons
    ],
    ids=str,
)
def test_labels_that_only_resemble_dates_stay_labels(cells):
    assert Columns.of(pd.DataFrame({"c": cells}))[0].each[0].levels == tuple(sorted(cells))


@pytest.mark.parametrize("cells", [["2009-10"], ["2009-10", "2009-11"], ["2009-10", "2010-11", "2010-11-05"]])
def test_months_that_only_resemble_seasons_stay_dates(cells):
    assert Columns.of(pd.DataFrame({"c": cells}))[0].each[0].kind == "date"


def test_masked_cells_are_gaps():
    np.testing.assert_array_equal(Columns.of(np.ma.masked_equal([[1, -9]], -9))[1], [[1, NAN]])


def column(*cells, numbers=40):
    return pd.DataFrame({"depth": [*cells, *map(str, range(numbers))]})


@pytest.mark.parametrize("word", ["?", "n/a", "NULL", " - ", ""])
@pytest.mark.parametrize("numbers", [2, 40])
def test_numbers_with_a_sign_for_gaps_are_numbers(word, numbers):
    found = Columns.of(column(*[word] * 50, numbers=numbers))[1]
    np.testing.assert_array_equal(found[:, 0], [*[NAN] * 50, *range(numbers)])


def test_another_word_among_numbers_is_a_gap_and_is_named():
    with pytest.warns(UserWarning, match=r"'depth' holds numbers, so \['refused'\] are read as gaps"):
        assert np.isnan(Columns.of(column(*["refused"] * 30))[1]).sum() == 30


@pytest.mark.parametrize(
    "cells",
    [
        ["1,250"],
        ["<5"],
        ["$3"] * 90,
        ["(4.5)"] * 40,
        ["1\xa0250"] * 40,
        ["1.250,5"] * 40,
        ["12 kg"],
        ["3 days"],
        list("abcd"),
    ],
    ids=lambda c: c[0],
)
def test_ambiguous_numbers_are_refused_by_name(cells):
    with pytest.raises(ValueError, match="column 'depth'"):
        Columns.of(column(*cells))


def test_a_few_codes_with_a_label_among_them_are_a_category():
    assert Columns.of(column("3+", numbers=3))[0].each[0].levels == ("0", "1", "2", "3+")


@pytest.mark.parametrize(
    ("fitted", "given", "cause"),
    [
        (1.0, np.inf, "infinity, in column 'c'"),
        (1.0, "-inf", "infinity, in column 'c'"),
        (1.0, "3 days", "column 'c' looks like numbers"),
        (1.0, "1,5", "column 'c' looks like numbers"),
        (1.0, "2024-01-01", "column 'c' holds numbers"),
        ("2024-01-01", "01/03/2024", "column 'c' looks like numbers or dates"),
        ("25/03/2024", "03/25/2024", "column 'c' looks like numbers or dates"),
        ("2024-01-01", 20240101, "column 'c' holds dates"),
        ("2024-01-01T00:00Z", "2024-01-01", "column 'c' holds zoned dates"),
    ],
)
def test_cells_of_another_kind_are_refused_by_name(fitted, given, cause):
    with pytest.raises(ValueError, match=cause):
        Columns.of(pd.DataFrame({"c": [fitted]}))[0].read(pd.DataFrame({"c": [given]}))


def test_an_identifier_is_not_kept():
    columns, numbers = Columns.of([[f"id{row}"] for row in [*range(100), 7]])
    assert columns.each[0].levels == ("id7",) and np.isnan(numbers).sum() == 99


@pytest.mark.parametrize("X", [{"a": [1, 2]}, pl.LazyFrame({"a": [1, 2]})], ids=["dict", "lazy"])
def test_what_is_not_yet_a_frame_is_refused_by_name(X):
    with pytest.raises(TypeError, match="make a DataFrame"):
        Columns.of(X)
