import io
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuvee.data.io import open_table, read_table
from cuvee.data.parsing.numbers import parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema import load
from cuvee.errors import DataError, SettingError
from cuvee.options import use_read_options

ROWS = [(1, "Amélie", 4.5), (1, "007", 3.0), (2, "NA", 0.5), (2, "7", 5.0), (3, "Amélie", 2.0)]
TABLE = pl.DataFrame(ROWS, ["user", "item", "rating"], orient="row")
CSV = TABLE.write_csv()
BODY = CSV.partition("\n")[2]
VARIANTS = {
    "plain": CSV,
    "no header": BODY,
    "no final newline": CSV.strip(),
    "tabs": CSV.replace(",", "\t"),
    "quoted tabs": TABLE.write_csv(quote_style="always", separator="\t"),
    "bars": BODY.replace(",", "|"),
    "colons": BODY.replace(",", "::"),
    "spaces": BODY.replace(",", " "),
    "aligned": BODY.replace(",", "   "),
    "padded": CSV.replace(",", " , "),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "decimal commas without a header": BODY.replace(",", ";").replace(".", ","),
    "quoted": TABLE.write_csv(quote_style="always"),
    "quoted after a space": TABLE.write_csv(quote_style="always").replace(",", ", "),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.encode("utf-16"),
    "Latin-1": CSV.encode("latin-1"),
    "decomposed accents": CSV.replace("é", "e\u0301", 1),
    "titles": "Ratings, by Ann, in May\nDraft\n\n" + CSV,
    "comment": "# exported today\n" + BODY,
    "blank rows": CSV.replace("\n", "\n\n,,\n"),
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "repeated header": CSV.replace("\n3,", "\nuser,item,rating\n3,"),
    "total row": CSV + "Total,,15\n",
    "row count footer": CSV + "(5 rows)\n",
    "Markdown fence": f"```csv\n{CSV}```\n",
    "NUL character": CSV.replace("NA", "NA\0"),
    "other names": " User ID ,MOVIE-id,Stars\n" + BODY,
    "RecBole": ("user_id:token,item_id:token,rating:float\n" + BODY).replace(",", "\t"),
    "pandas index": TABLE.to_pandas().to_csv(),
    "long unused cell": TABLE.with_columns(review=pl.Series(["x" * 200_000, *"abcd"])).write_csv(),
    "JSON Lines": TABLE.write_ndjson(),
    "JSON": json.dumps(TABLE.to_dicts(), indent=2),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_load_as_the_same_ratings(variant, write_file, csv_parser):
    schema, data = load(write_file(VARIANTS[variant]))
    users, items = (schema.get_vocabulary(mode).decode(data.codes[mode]) for mode in (0, 1))
    assert list(zip(users, items, data.target.tolist(), strict=True)) == ROWS


@pytest.mark.parametrize("item_id", ["007", "+7", "7.10", "1e5", "NA", str(2**64), '12" single', "it's"])
def test_id_below_the_sampled_rows_is_unchanged(item_id, write_file, csv_parser):
    lines = [f"{user},7,3" for user in range(300)]
    lines[250:250] = [f"1,{item_id},4", "2,7,1", f"3,{item_id},4"]
    table = read_table(write_file("user,item,rating\n" + "\n".join(lines)))
    assert table["item"][249:254].to_list() == ["7", item_id, "7", item_id, "7"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('item,title\n1,"a,\n""b"""\n2,c\n', [(1, 'a,\n"b"'), (2, "c")]),
        ('item\ttitle\n1\t"a\nb"\n2\tc\n', [(1, "a\nb"), (2, "c")]),
        ('item\ttitle\n1\t"Great" film\n2\tc\n', [(1, '"Great" film'), (2, "c")]),
        ('item\ttitle\n1\t"Weird\n2\tc\n', [(1, '"Weird'), (2, "c")]),
        ('item\ttitle\n1\t"Weird\n2\tc\n3\t12"\n', [(1, '"Weird'), (2, "c"), (3, '12"')]),
        ('item\ttitle\tsize\n1\t"Weird\t12"\n', [(1, '"Weird', '12"')]),
        ('item,title\n1,"Weird\n2,c\n3,12"\n', [(1, '"Weird'), (2, "c"), (3, '12"')]),
        ('item,path\n1,"C:\\dir\\"\n2,"a,b"\n', [(1, "C:\\dir\\"), (2, "a,b")]),
        ("item,genres\n1,a|b|c\n2,a|c|d\n", [(1, "a|b|c"), (2, "a|c|d")]),
        ("1,a|b|c\n2,a|c\n3,b|d\n", [(1, "a|b|c"), (2, "a|c"), (3, "b|d")]),
        (
            "1|Heat, The|x\n2|Up, A, B|y\n3|Big, A|y\n",
            [(1, "Heat, The", "x"), (2, "Up, A, B", "y"), (3, "Big, A", "y")],
        ),
        ("item\nToy Story\nRocky 2\n", [("Toy Story",), ("Rocky 2",)]),
        ("user\titem\n1\t\\N\n\\N\tb\n", [(1, None), (None, "b")]),
        ("user,rating\nann,1\nbob,2\nTotal,4\n", [("ann", 1), ("bob", 2), ("Total", 4)]),
        ("id,user,id,user\n1,2,3,2\n", [(1, 2, 3)]),
    ],
)
def test_cells_with_quotes_and_delimiters(text, expected, write_file, csv_parser):
    assert read_table(write_file(text)).rows() == expected


@pytest.mark.parametrize("title", ['12" single', '"Up"', 'a", b', 'back\\slash "x"'])
def test_backslash_escapes_are_found_anywhere_in_the_file(title, write_file, csv_parser):
    escaped = title.replace("\\", "\\\\").replace('"', '\\"')
    text = "item,title,year\n" + "1,plain\\text,1999\n" * 4000 + f'2,"{escaped}",2001\n' * 2
    assert read_table(write_file(text))[3999:].rows() == [(1, "plain\\text", 1999), *[(2, title, 2001)] * 2]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1^2,5\n3^4,5\n", {"delimiter": "^"}, [(1, "2,5"), (3, "4,5")]),
        ("1 ~|~ a\n2 ~|~ b\n", {"delimiter": "~|~"}, [(1, "a"), (2, "b")]),
        ("1\ta;b\n", {"delimiter": r"\t"}, [(1, "a;b")]),
        ("ann,Alien\nbob,Heat\n", {"has_header": False}, [("ann", "Alien"), ("bob", "Heat")]),
        ("10,20\n1,2\n", {"has_header": True}, [(1, 2)]),
        ("item\nПривет\n".encode("cp1251"), {"encoding": "cp1251"}, [("Привет",)]),
        ("item\n1\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, [(1,)]),
    ],
)
def test_read_options_override_inference(text, options, expected, write_file, csv_parser):
    with use_read_options(options):
        assert read_table(write_file(text)).rows() == expected


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"encoding": "klingon"}, SettingError, "encoding must name a text encoding"),
        ({"encoding": "utf-8"}, DataError, "line 2 is not valid utf-8"),
        ({"delimiter": ""}, SettingError, "delimiter must be a non-empty string"),
    ],
)
def test_wrong_read_options_are_rejected(options, error_type, message, write_file):
    with use_read_options(options), pytest.raises(error_type, match=message):
        read_table(write_file(CSV.encode("cp1252")))


@pytest.mark.parametrize(("encoding", "expected"), [("utf-8-sig", None), ("cp1252", "cp1252"), ("utf-16", "utf-16")])
def test_table_records_an_encoding_other_than_utf8(encoding, expected, write_file):
    titles = ["„Fuß“", *["Amélie’s €"] * 5]
    table = open_table(write_file("\n".join(["item", *titles]).encode(encoding)))
    assert (table.encoding, table["item"].to_list()) == (expected, titles)


def test_invalid_byte_does_not_change_the_rest_of_a_utf8_file(write_file):
    table = open_table(write_file("item\nAmélie\n".encode() + b"caf\xe9\n"))
    assert (table.encoding, table["item"].to_list()) == (None, ["Amélie", "café"])


def test_stored_decimal_separator_applies_to_a_later_file(write_file):
    training = open_table(write_file("user;rating;weight\n1;4,5;1.000\n"))
    options = ParseOptions(decimal=training.infer_decimal_separator("rating", "weight", None))
    later = open_table(write_file("user,weight\n1,9.251\n", "later.csv"), parse_options=options)
    assert parse_numbers(later["weight"], options).tolist() == [9251]
    assert open_table(write_file(CSV)).infer_decimal_separator("rating") == "."


def test_first_row_of_strings_is_restored_as_data(write_file):
    schema, data = load(write_file("ann,Alien\nbob,Heat\nann,Heat\n"))
    assert len(data) == 3
    table = open_table(write_file("bob,Alien\n")).restore_header_row(schema.get_vocabulary(0))
    assert table.frame.rows() == [("bob", "Alien")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("user,item,rating\n", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0", "neither text"),
        (b"PAR1 and no more", "Cannot read"),
        ("user,item,rating\n1,2,3\n1,Up, again,3\n", "line 3 has 4 cells"),
        ('user,item,rating\n1,2,3\n1,"Up,3\n2,2,2\n', "line 3: unexpected end"),
        ('Title\nuser,item,rating\n1,"a\nb",3\n\n1,3,good\n', "line 6, column 'rating': 'good' is not a number"),
        ("user,item,rating\n1,2,3\n1,3,inf\n", "line 3, column 'rating': 'inf' is infinite"),
        ("user,item,rating,rating\n1,2,3,4\n", "two columns are named 'rating'"),
        ("user,item,rating,date\n1,2,3,01/02/2024\n", "line 2, column 'date': '01/02/2024' could have the day"),
        ("user;item;weight\n1;2;950\n1;3;1.234\n", "line 3, column 'weight': '1.234' could have decimals or thousands"),
        ('{"user": 1, "item": 2}\n{"user": 1,\n', "line 2 is not a JSON object"),
        ("1:\n5,3,2005-09-06\n6,x,2005-09-06\n", "line 3: expected 'movie:'"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 99999999999\n1 1 1\n", "is truncated"),
    ],
)
def test_error_names_the_file_line_and_cause(content, message, write_file, csv_parser):
    with pytest.raises(DataError, match=message) as raised:
        load(write_file(content))
    assert "table.csv" in str(raised.value)


VALID_FILES = [
    CSV.encode(),
    b'a;b;"c d";4,5;31.01.2024 10:00\n1;2;3;4;01.02.2024\n',
    b"1::2::3::978300760\n1::3::4::978300761\n",
    b"1:\n7,3,2005-09-06\n2:\n8,4,2005-09-07\n",
    b"%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 1.5\n2 2 3\n",
    b"1,2 1:0.5 7:1\n3 2:1\n",
    b'{"user": 1, "item": "a", "rating": 2, "time": "2024-01-31T10:00:00Z"}\n',
]
INSERTIONS = [b"", b"\n", b"\r", b'"', b",", b";", b":", b" ", b"-", b"9" * 30, b"\xff", b"\\", b"[", b"#"]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(INSERTIONS)), max_size=4)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(VALID_FILES), EDITS)
def test_corrupted_file_loads_valid_data_or_raises_data_error(content, edits):
    for relative_position, deleted_count, insertion in edits:
        offset = int(relative_position * len(content))
        content = content[:offset] + insertion + content[offset + deleted_count :]
    try:
        schema, data = load(io.BytesIO(content))
    except DataError:
        return
    schema.check()
    data.check()
    assert np.isfinite(data.target).all()
