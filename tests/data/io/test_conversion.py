import pandas as pd
import polars as pl

from cuvee.data.io import read_table
from cuvee.data.io.conversion import convert_and_align, convert_table, get_table_library


def test_table_library_is_detected(ratings):
    sources = [ratings, "a.csv", ratings.to_pandas(), ratings.to_pandas()["user"], ratings.to_arrow()]
    assert list(map(get_table_library, sources)) == ["polars", "polars", "pandas", "pandas", "arrow"]


def test_table_is_converted_without_rounding_ids(ratings):
    assert convert_table(ratings, "polars") is ratings
    assert convert_table(ratings, "arrow").equals(ratings.to_arrow())
    assert convert_table(pl.DataFrame({"id": [2**60 + 1, None]}), "pandas").id[0] == 2**60 + 1


def test_vector_column_is_converted_to_pandas():
    table = pl.DataFrame({"vector": pl.Series([[1, 2], [3, 4]], dtype=pl.Array(pl.Float32, 2))})
    assert [vector.tolist() for vector in convert_table(table, "pandas").vector] == [[1, 2], [3, 4]]


def test_result_keeps_the_index_and_types_of_a_pandas_query(ratings):
    frame = ratings.to_pandas().astype({"item": "category"}).set_axis(list("vwxyz"))
    result = read_table(frame).with_columns(prediction=pl.col("rating") * 2)
    pd.testing.assert_frame_equal(convert_and_align(result, frame), frame.assign(prediction=frame.rating * 2))
    assert convert_and_align(result[:2], frame).index.tolist() == [0, 1]
