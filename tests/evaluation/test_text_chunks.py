"""Text files that are parsed a chunk at a time, against the same files line by line."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ioukit.evaluation._read import Input, read_input
from ioukit.evaluation._read.rows import RowTable

NUMBERS = st.one_of(
    st.floats(0, 1).flatmap(lambda x: st.sampled_from([repr(x), f"{x:g}", f"{x:.18e}"])),
    st.sampled_from(["1", ".5", "1.", "+0.5", "-0"]),
)
ROWS = st.tuples(st.sampled_from(["0", "12", "1.0"]), *[NUMBERS] * 5)
ODD_FIELDS = ["", "0.5 7", "x", '"1"', "0_1", "nan", "0,5", "é", "1\f", "1\xa01", "difficult", "."]


@st.composite
def generate_files(draw):
    rows = draw(st.lists(ROWS.map(list), min_size=1, max_size=6))
    if draw(st.booleans()):
        draw(st.sampled_from(rows))[draw(st.integers(0, 5))] = draw(st.sampled_from(ODD_FIELDS))
    files = [draw(st.sampled_from(["", "\ufeff", "\n "])) for _ in range(3)]
    for row in rows:
        ending = draw(st.sampled_from(["\n", "\r\n", "\r", " \n\n"]))
        files[draw(st.integers(0, 2))] += (
            draw(st.sampled_from([" ", "\t", "  "])).join(row) + ending
        )
    return [files[0].rstrip(), *files[1:]]


def read_columns(request):
    try:
        x = read_input(request)
    except ValueError as error:
        return str(error)
    columns = x.image_indices, x.class_indices, x.shapes.values, x.scores, x.positions
    return [c.tobytes() for c in columns], x.classes, x.counts, list(map(x.locate, range(len(x))))


@pytest.mark.parametrize("file_format", ["yolo", "xywh"])
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(generate_files())
@example(["", "\r", " "])
def test_chunks_equal_lines(tmp_path, file_format, files):
    for index, text in enumerate(files):
        (tmp_path / f"{index}.txt").write_bytes(text.encode())
    request = Input("detection", tmp_path, file_format)
    actual = read_columns(request)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowTable, "_add_chunk", lambda *_: False)
        assert actual == read_columns(request)


def test_ordinary_files_are_not_parsed_by_line(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(b"3 0.5 0.5 0.25 1e-05 0.9\r\n\r\n4 0.5 0.5 1 1 0.8")
    monkeypatch.delattr(RowTable, "add_lines")
    detections = read_input(Input("detection", tmp_path, "yolo"))
    assert detections.shapes.values.tolist() == [[0.5, 0.5, 0.25, 1e-5], [0.5, 0.5, 1, 1]]
    assert detections.locate(1).endswith("a.txt, line 3")
