"""`DataPreprocessor` reads columns as the estimators do."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.utils.estimator_checks import check_estimator

from tnlearn import DataPreprocessor

CSV = "size,colour,code\n1,red,10\n,,2\n5,blue,2\n"
FRAME = pd.read_csv(io.StringIO(CSV))
EXPECTED = [[-1, 0, 1, 0, 0, 1], [0, 0, 0, 1, 1, 0], [1, 1, 0, 0, 1, 0]]


def named():
    return DataPreprocessor(["size"], ["colour", "code"], "MinMax", (-1, 1))


def test_named_columns():
    fitted = named().fit(FRAME.assign(unused=0))
    np.testing.assert_allclose(fitted.transform(FRAME[["code", "size", "colour"]]), EXPECTED)
    names = ["size", "colour_blue", "colour_red", "colour_nan", "code_2", "code_10"]
    assert fitted.set_output(transform="pandas").transform(FRAME).columns.tolist() == names
    assert not fitted.transform(FRAME.assign(colour="green")).filter(like="colour").any(axis=None)
    np.testing.assert_allclose(
        DataPreprocessor("size").fit_transform(FRAME)[:, 0], 1.5**0.5 * np.r_[-1, 0, 1]
    )


@pytest.mark.parametrize(
    "table",
    [FRAME.convert_dtypes(), pd.read_csv(io.StringIO(CSV), dtype=str), pl.read_csv(io.StringIO(CSV))],
    ids=["nullable", "text", "polars"],
)
def test_dtypes_do_not_matter(table):
    np.testing.assert_allclose(named().fit(FRAME).transform(table), EXPECTED)
    np.testing.assert_allclose(named().fit(table).transform(FRAME), named().fit_transform(table))


def test_a_blank_row_alone_and_a_code_that_turns_the_others_to_text():
    fitted = named().fit(FRAME)
    np.testing.assert_allclose(
        fitted.transform(pd.read_csv(io.StringIO("size,colour,code\n,,2"))), EXPECTED[1:2]
    )
    found = fitted.transform(pd.read_csv(io.StringIO(CSV + "1,red,3+")))
    np.testing.assert_allclose(found, [*EXPECTED, [-1, 0, 1, 0, 0, 0]])


def test_given_no_columns_it_finds_them():
    table = pd.concat([FRAME] * 20).assign(
        day=pd.date_range("2020", periods=60), key=[f"k{i}" for i in range(60)]
    )
    names = DataPreprocessor().fit(table).get_feature_names_out().tolist()
    assert names == ["size", "code", "day", "colour_blue", "colour_red", "colour_nan"]


def test_mistakes_are_named():
    for call, cause in [
        (lambda: DataPreprocessor(["size"], num_scaler="robust").fit(FRAME), "unknown num_scaler 'robust'"),
        (lambda: DataPreprocessor(["sise"]).fit(FRAME), "no column 'sise'"),
        (lambda: DataPreprocessor(["colour"]).fit(FRAME), "'colour'"),
        (lambda: named().fit(FRAME).transform(FRAME[["size", "code"]]), r"missing: \['colour'\]"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_check_estimator():
    check_estimator(DataPreprocessor(), on_skip=None)
