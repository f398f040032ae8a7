"""Columns of vectors, as data frames and Arrow hold them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamgmm import StreamingGMM
from streamgmm.errors import InputError

RNG = np.random.default_rng(0)
X = (10 * np.eye(3, 6)[np.arange(300) % 3] + RNG.normal(size=(300, 6))).astype(np.float32)


def lists(rows):
    return pa.array(rows, pa.list_(pa.float32()))


COLUMNS = {
    "arrow lists": lists,
    "arrow slice": lambda rows: lists([[1.0], *rows])[1:],
    "arrow chunks": lambda rows: pa.chunked_array([lists(rows[:7]), lists(rows[7:])]),
    "arrow fixed size": lambda rows: pa.array(rows, pa.list_(pa.float32(), 6)),
    "arrow table": lambda rows: pa.table({"v": lists(rows)}),
    "arrow batch": lambda rows: pa.record_batch({"v": lists(rows)}),
    "polars list": lambda rows: pl.Series(rows, dtype=pl.List(pl.Float32)),
    "polars array": lambda rows: pl.Series(rows, dtype=pl.Array(pl.Float32, 6)),
    "polars frame": lambda rows: pl.DataFrame({"v": lists(rows)}),
    "pandas frame": lambda rows: pa.table({"v": lists(rows)}).to_pandas(),
    "pandas on arrow": lambda rows: pa.table({"v": lists(rows)}).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture(scope="module")
def fitted():
    return StreamingGMM(3, random_state=0).fit(X)


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_gives_what_its_matrix_gives(kind, fitted):
    column = COLUMNS[kind](X.tolist())
    model = StreamingGMM(3, random_state=0).fit(column)
    assert model.n_features_in_ == 6
    np.testing.assert_allclose(model.score_samples(column), fitted.score_samples(X), atol=1e-3)


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_null_in_a_column_is_a_bad_row(kind):
    result = StreamingGMM(3, random_state=0).fit(X).process(COLUMNS[kind]([*X[:9].tolist(), None]))
    assert result.errors == {9: "no vector"}


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_columns_of_numbers_are_still_features(frame, names):
    model = StreamingGMM(2, random_state=0).fit(frame(dict(zip(names, X.T, strict=False))))
    assert model.feature_names_in_.tolist() == names


@pytest.mark.parametrize(
    "convert",
    [np.asarray, list, lambda x: pa.array(x.tolist()), pa.FixedShapeTensorArray.from_numpy_ndarray],
)
def test_rows_of_several_vectors_are_refused_as_such(convert, fitted):
    with pytest.raises(InputError, match="several vectors"):
        fitted.predict(convert(X.reshape(100, 3, 6)))


@pytest.mark.parametrize("given", [np.full(900, 0.125), np.full((2, 450), 0.125j), [["0.125 " * 900]]])
def test_an_error_does_not_print_the_vector(given, fitted):
    with pytest.raises(InputError) as caught:
        fitted.predict(given)
    assert str(caught.value).count("0.125") < 100


@pytest.mark.parametrize("dtype", [object, "string"])
def test_a_frames_missing_texts_and_fields_reach_an_alert_and_a_file_as_nulls(dtype, tmp_path):
    model, sent = StreamingGMM(3, random_state=0).fit(X), np.array(["2024-01-31T12:00"] * 200, "M8[ns]")
    frame = pd.DataFrame({"sent": sent, "read": pd.NaT, "stars": pd.array([None] * 200, "Int64")})
    texts = pd.Series([np.nan, "junk"] * 100, dtype=dtype)
    junk = 50 * np.random.default_rng(1).normal(size=(200, 6))
    alert = model.process(junk, texts=texts, fields=dict(frame) | {"array": sent}).alerts[0]
    assert {sample.get("text") for sample in alert.samples} == {None, "junk"}
    expected = {"sent": "2024-01-31T12:00:00", "read": None, "stars": None, "array": "2024-01-31T12:00:00"}
    assert all(expected.items() <= sample.items() for sample in alert.samples)
    model.save(tmp_path / "model")


@pytest.mark.parametrize("name", ["ids", "texts"])
def test_one_string_is_no_column(name, fitted):
    with pytest.raises(InputError, match=f"{name} must have one value for each row"):
        fitted.process(X[:3], **{name: "abc"})
