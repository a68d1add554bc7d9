import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuvee.data.io import read_table
from cuvee.data.io.writers import write_table
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import SettingError

ID_CHARACTERS = st.sampled_from("=+-@'\",;|\n a0.7é🎬\\")
IDS = st.text(ID_CHARACTERS, min_size=1, max_size=6).filter(lambda text: text == text.strip())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(IDS, min_size=1, max_size=6), st.sampled_from(["csv", "tsv", "jsonl", "parquet"]))
def test_written_ids_round_trip(tmp_path_factory, ids, suffix):
    table = pl.DataFrame({"user": ids, "item": ids[::-1]})
    path = tmp_path_factory.mktemp("output") / f"ids.{suffix}"
    write_table([table[:1], table[1:]], path)
    vocabulary = Vocabulary.from_ids(table["user"])
    actual = [vocabulary.encode(column).tolist() for column in read_table(path)]
    assert actual == [vocabulary.encode(column).tolist() for column in table]


def test_csv_output_escapes_formulas(capfd):
    table = pl.DataFrame({"=a": ["=1+1", "@x", "\t+1", "-5", "-5+3", "b"], "number": -1.5, "list": [["=c", "d"]] * 6})
    write_table([table], None)
    lines = capfd.readouterr().out.splitlines()
    assert [line.split(",")[0] for line in lines] == ["'=a", "'=1+1", "'@x", "'\t+1", "-5", "'-5+3", "b"]
    assert lines[-1] == "b,-1.5,'=c|d"


@pytest.mark.parametrize("name", ["output.csv", "output.parquet"])
def test_interrupted_write_preserves_the_existing_file(name, ratings, write_file, tmp_path):
    def generate_batches():
        yield ratings
        raise KeyboardInterrupt("interrupted")

    path = write_file("existing", name)
    with pytest.raises(KeyboardInterrupt, match="interrupted"):
        write_table(generate_batches(), path)
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(path, "existing")]


def test_unknown_output_suffix_is_rejected(ratings, tmp_path):
    with pytest.raises(SettingError, match=r"output must end in \.csv"):
        write_table([ratings], tmp_path / "output.xlsx")
