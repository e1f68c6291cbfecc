import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.data.tabular.numbers import as_numbers
from quantkit.errors import DataError
from tests.data.spooling import column, port, spooled

ROWS = np.float32([[0.5, 1234.5, 31], [-1.25, 20, 45], [2, 7.75, 28]])
FRAME = pd.DataFrame(ROWS.astype(float), columns=["width", "Unit Price", "age"])
THREE = port(shape=(None, 3))
FILES = {
    "plain.csv": "a,b,c\n0.5,1234.5,31\n-1.25,20,45\n2,7.75,28\n",
    "bare.csv": "0.5,1234.5,31\n-1.25,20,45\n2,7.75,28",
    "german.CSV": "\ufeffMessung 3\r\n;;\r\na;b;c\r\n0,5;1.234,5;31\r\n;;\r\n-1,25;20;45\r\n2;7,75;28\r\n",
    "quoted.csv": 'a,b,c\n"0,5","1 234,5",31\n"\u22121,25",20,45\n2,"7,75",28\n',
    "thousands.csv": 'a, b, c,\n.5, "1,234.50", 31,\n-1.25, 2e1, 45,\n+2, 7.75, 28,\n',
    "units.tsv": "a\tb\tc\nmm\tEUR\tyears\n0.5\t1234.5\t31\n-1.25\t20\t45\n2\t7.75\t28\n",
    "labelled.csv": "ID,a,b,c,Label\n7,0.5,1234.5,31,x\n8,-1.25,20,45,y\n9,2,7.75,28,x\n",
    "pandas.csv": pd.DataFrame(ROWS).to_csv(),
    "spaces.txt": "a b c\n0.5 1234.5 31\n-1.25 20 45\n2 7.75 28\n",
    "records.jsonl": FRAME.to_json(orient="records", lines=True),
}
OBJECTS = {
    "frame": FRAME,
    "frame beside labels": (FRAME, pd.Series([0, 1, 0])),
    "frame with labels": FRAME.assign(target=1).set_axis([9, 5, 7]),
    "arrow": pa.table(FRAME),
    "columns": dict(FRAME),
    "records": FRAME.to_dict("records"),
    "structured": FRAME.to_records(index=False),
}


def write(folder, content, name="a.csv"):
    (folder / name).write_bytes(content.encode())
    return folder / name


def rows(dataset, input_port=THREE, **flags):
    return np.concatenate(column(dataset, input_port, **flags))


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name):
    np.testing.assert_array_equal(rows(write(tmp_path, FILES[name], name)), ROWS, strict=True)


def test_parquet_without_its_index(tmp_path):
    FRAME.set_axis([9, 5, 7]).to_parquet(tmp_path / "a.parquet")
    np.testing.assert_array_equal(rows(tmp_path), ROWS)


@pytest.mark.parametrize("name", OBJECTS)
def test_objects_go_in_order_to_one_input_or_by_name_to_several(name):
    np.testing.assert_array_equal(rows(OBJECTS[name]), ROWS)
    ports = port("age", (None, 1), "int64"), port("unit_price", (None, 1)), port("width", (None,))
    feeds, _ = spooled(OBJECTS[name], *ports)
    assert [array.tolist() for array in feeds[1].values()] == [[[45]], [[20]], [-1.25]]


def test_strings_keep_their_leading_zeros_and_large_ids_their_digits(tmp_path):
    path = write(tmp_path, f"zip,user\n00501,{2**53 + 1}\n")
    (feeds,), _ = spooled(path, port("zip", (None, 1), object), port("user", (None, 1), "int64"))
    assert (feeds["zip"].item(), feeds["user"].item()) == ("00501", 2**53 + 1)


def test_columns_are_dropped_or_chosen(tmp_path):
    path = write(tmp_path, FRAME.assign(kind="rose").to_csv(index=False))
    np.testing.assert_array_equal(rows(path, drop_column="Kind"), ROWS)
    np.testing.assert_array_equal(rows(path, drop_column=4), ROWS)
    np.testing.assert_array_equal(rows(path, column=["age", "unit_price", "width"]), ROWS[:, ::-1])
    with pytest.raises(DataError, match=r"4 columns.*`drop_column=`"):
        rows(path)


def test_files_of_one_folder_must_agree_on_the_order(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(DataError, match="different orders"):
        rows(tmp_path)
    np.testing.assert_array_equal(rows(tmp_path, column=list(FRAME)), np.tile(ROWS, (2, 1)))


def test_a_series_is_cut_into_windows():
    windows = np.stack([ROWS[:2], ROWS[1:]])
    np.testing.assert_array_equal(rows(FRAME, port(shape=(None, 2, 3))), windows)
    np.testing.assert_array_equal(rows(FRAME, port(shape=(1, 3, None)), length=2), windows.transpose(0, 2, 1))
    for shape in ((None, 3), (2, 3)):
        np.testing.assert_array_equal(column(FRAME, port(shape=shape), length=2), windows)
    for shape, message in (((1, None, 3), "`length=`"), ((1, 3, 3), "before time or after")):
        with pytest.raises(DataError, match=message):
            rows(FRAME, port(shape=shape))


def test_empty_cells_are_nan(tmp_path):
    np.testing.assert_array_equal(rows(write(tmp_path, "a,b,c\n1,,NA\n2,3\n")), [[1, np.nan, np.nan], [2, 3, np.nan]])
    np.testing.assert_array_equal(rows(write(tmp_path, ",8,7\n1,2,3\n4,5,6\n"))[0], [np.nan, 8, 7])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b;c\n1,234;2;3\n", "point or the comma"),
        ("a;b;c\n1.234;2;3\n", "point or the comma"),
        ("a,b,c\n1,2,3\n1,2 kg,3\n", "'2 kg' in line 3"),
        ("a,b,c\n1,2,3\n4,5,6\n1,2,3,4\n", "line 4"),
        ("a,b,c\n1,2,3\n4,5,6\nTotal,7,9\n", "totals"),
        ("a,b,label\n1,2,3\n", "a feature, or a label"),
        ("2001,2002,2003\n" + "1,5,2\n" * 5, "names or a sample"),
        ("#REF!,2,2\n1,2,3\n1,2,3\n", "'#REF!' in line 1"),
        ("a,b,c\n", "empty"),
    ],
)
def test_an_ambiguous_or_faulty_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        rows(write(tmp_path, content))


def test_a_set_settles_the_header_and_the_decimal_mark(tmp_path):
    path = write(tmp_path, "5;9;7\n1,234;1.234;3\n")
    np.testing.assert_allclose(rows(path, header=True, decimal=","), [[1.234, 1234, 3]])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\xa0,"]))
def test_a_number_in_any_locale(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert as_numbers(pa.array([cell]), "a", ["line 1"], marks[1], "").tolist() == [cents / 100]


def test_a_number_that_is_a_columns_name():
    with pytest.raises(DataError, match="of that name, or the one at that place"):
        rows(pd.DataFrame(np.eye(4)), drop_column=3)
    np.testing.assert_array_equal(rows(pd.DataFrame(np.eye(4)), drop_column="3"), np.eye(4)[:, :3])
    np.testing.assert_array_equal(rows(FRAME.assign(**{"2020": 1}), drop_column=2020), ROWS)


def test_narrow_integers_in_a_frames_columns_are_no_pixels():
    columns = dict(FRAME.astype({"age": "uint8"}))
    assert column(columns, port("age", (None, 1)), port("width", (None, 1)), name="age")[0].item() == 31
