"""The tables of operation by shape by device match the code."""

import pytest

from ioukit._geometry.formats import FORMATS
from tests.support import support_tables as tables
from tests.support.dependencies import import_triton

HINT = "run python -m tests.support.support_tables"


def test_every_pair_listed_as_unsupported_raises_the_same_kind_of_error():
    rows = [row[2:-2].split(" | ") for row in tables.find_table("Operation").splitlines()[2:]]
    cells_by_name = {name: cells for names, *cells in rows for name in names.split(", ")}
    assert cells_by_name.keys() == tables.OPERATIONS.keys(), HINT
    for name, operation in tables.OPERATIONS.items():
        for cell, column in zip(cells_by_name[name], tables.COLUMNS.values(), strict=True):
            if cell == tables.UNSUPPORTED and "distance" not in name:  # that one compiles first
                assert not tables.is_supported(operation, *column), HINT


def test_every_kind_of_format_has_a_column():
    def describe_kind(fmt):
        return fmt.canonical_name, fmt.is_relative

    listed = {describe_kind(FORMATS[fmt]) for fmt, _ in tables.COLUMNS.values()}
    assert listed == set(map(describe_kind, FORMATS.values()))


def test_the_part_table_is_current():
    assert tables.find_table("Part") == tables.render_part_table(), HINT


@pytest.mark.slow  # compiles most kernels for each shape
def test_the_operation_table_is_current():
    import_triton()
    assert tables.find_table("Operation") == tables.render_operation_table(), HINT
