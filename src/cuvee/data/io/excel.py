"""Excel and OpenDocument workbooks."""

import polars as pl

from cuvee.data.io.header_detection import HEAD_ROW_COUNT, build_table, clean_cells, find_table_start
from cuvee.data.io.table import Table
from cuvee.utils import progress


def read_workbook(content: bytes, name: str) -> Table:
    """Return the table on the first visible sheet that has at least two rows and two columns."""
    import fastexcel

    workbook = fastexcel.read_excel(content)
    sheets = (
        workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string")
        for sheet_name in workbook.sheet_names
    )
    sheet = max(sheets, key=lambda sheet: (sheet.visible == "visible", min(sheet.width, 2), min(sheet.height, 2)))
    if len(workbook.sheet_names) > 1:
        progress.log_info(f"Reading the sheet {sheet.name!r} of {name}.")
    cells = clean_cells(pl.DataFrame(sheet).cast(pl.String))
    start_index, header = find_table_start(cells.head(HEAD_ROW_COUNT).fill_null("").rows(), name)
    return build_table(cells[start_index:], header, name, first_line=start_index + 1)
