import resource

import numpy as np
import pyarrow as pa

from tunegate.store import cache, tables

LAYOUT = tables.schema(id=pa.int64(), text=pa.string())


def test_a_table_that_is_paged_out_while_it_is_read_stays_whole(tmp_path):
    rows = [{"id": number, "text": f"{number:0200}"} for number in range(100_000)]
    table = tables.read(tables.store_rows(tmp_path, LAYOUT, rows))

    assert list(tables.rows(table)) == rows
    assert list(tables.rows(table, tables.keys(table, "id") % 3 == 0)) == rows[::3]


def test_more_small_tables_are_read_than_files_may_be_open(tmp_path):
    path = tables.store_rows(tmp_path, LAYOUT, [{"id": 7, "text": "a"}])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        table = tables.read(*[path] * 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert np.array_equal(tables.keys(table, "id"), [7] * 2000)


def test_cached_work_goes_stale_with_its_inputs_the_source_and_the_libraries(monkeypatch):
    def key_with(name, value):
        with monkeypatch.context() as patched:
            patched.setattr(cache, name, value)
            patched.setattr(cache, "_software", cache._software.__wrapped__)
            return cache.cache_key("rows")

    keys = {cache.cache_key("rows"), cache.cache_key("other rows")}
    keys |= {key_with("library_versions", lambda: {"torch": "99"}), key_with("digest_files", lambda *_: "edited")}
    assert (len(keys), key_with("digest", cache.digest)) == (4, cache.cache_key("rows"))
