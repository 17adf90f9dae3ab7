"""NumPy, pandas and Arrow: counted once, named, and given back."""

import pytest
from shells import MiB, held


def test_a_view_keeps_its_whole_base(book):
    book.run("import numpy as np; corner = np.ones((1024, 1024))[:1, :1]")
    assert held(book)["corner"].bytes == 8 * MiB


def test_a_dataframe_shares_with_its_column_and_counts_its_strings(book):
    pytest.importorskip("pyarrow")
    book.run("""
        import numpy as np, pandas as pd
        words = pd.array(["12345678"] * 2**20, dtype="string[pyarrow]")
        frame = pd.DataFrame({"number": np.arange(2**20), "word": words})
        column = frame["number"]
        del words
    """)
    frame = held(book)["frame"]
    assert frame.path == "frame -> values"
    assert frame.shared_bytes == 8 * MiB
    assert frame.alone_bytes >= 12 * MiB


@pytest.fixture
def arrow(book):
    pytest.importorskip("pyarrow")
    book.run("import numpy as np, pyarrow as pa, pyarrow.compute as pc")
    return book


@pytest.mark.parametrize(
    "wrapper",
    [
        "pa.py_buffer(values)",
        "pa.array(values)",
        "pa.chunked_array([values[:5], values, values[5:]])",
        "pa.table({'a': values, 'b': values}).slice(0, 1)",
        "pa.record_batch({'a': values})",
        "pa.DictionaryArray.from_arrays(pa.array([], 'int8'), values)",
    ],
)
def test_arrow_over_numpy_counts_once(arrow, wrapper):
    arrow.run(f"values = np.arange(2**20); wrapper = {wrapper}")
    rows = held(arrow)
    assert rows["wrapper"].shared_bytes == rows["values"].bytes == 8 * MiB
    assert rows["wrapper"].alone_bytes < MiB


def test_an_old_table_goes_back_to_the_system(arrow):
    arrow.run("pa.table({'a': pc.add(pa.array(np.arange(2**24)), 1)})")
    arrow.run("report = reclaim.free_all()")
    assert arrow["report.dropped[0].name"].startswith("Out[")
    assert arrow["report.freed_bytes"] >= 126 * MiB


def test_a_mapped_file_is_not_ram(arrow):
    arrow.run("""
        table = pa.table({"a": np.arange(2**20)})
        with pa.ipc.new_file("rows.arrow", table.schema) as writer:
            writer.write(table)
        table = pa.ipc.open_file(pa.memory_map("rows.arrow")).read_all()
    """)
    table = held(arrow)["table"]
    assert (table.device, table.bytes) == ("disk", 8 * MiB)


def test_an_extension_type_runs_no_code(arrow):
    arrow.run("""
        calls = []
        class Metres(pa.ExtensionType):
            def __init__(self):
                super().__init__(pa.int64(), "metres")
            def __arrow_ext_serialize__(self):
                return b""
            def __arrow_ext_class__(self):
                calls.append("class")
                return pa.ExtensionArray
        metres = Metres()
        table = pa.table({"a": metres.wrap_array(pc.add(pa.array(np.arange(2**20)), 1))})
        calls.clear()
    """)
    assert held(arrow)["table"].bytes == 8 * MiB
    assert arrow["calls"] == []


def test_an_array_passed_to_release_is_not_called_freed(book):
    book.run("import numpy as np; values = np.ones(2**20); report = reclaim.release(values)")
    assert "values" not in book
    assert book["[item.bytes for item in report.skipped]"] == [8 * MiB]
    assert book["sum(item.bytes for item in report.dropped)"] < MiB
