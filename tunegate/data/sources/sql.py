"""The rows of a SQL query."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tunegate.config.data import SqlSource
from tunegate.data.formats.grid import GridRow, sheet_of
from tunegate.data.formats.sheet import Sheet
from tunegate.errors import InputError, brief
from tunegate.wording import quoted


def query(source: SqlSource) -> Iterator[Sheet]:
    """One sheet, whose rows can be read until the next is asked for."""
    from sqlalchemy import NullPool, create_engine, exc

    name = f"query on ${source.url_env}"
    url = os.environ.get(source.url_env)
    if not url:
        raise InputError(
            f"data.source: set the environment variable {source.url_env} to the database's SQLAlchemy URL."
        )
    try:
        engine = create_engine(url, poolclass=NullPool)
    except ImportError as error:
        raise InputError(f"{name}: install the database's driver: {brief(error)}") from None
    except (exc.ArgumentError, ValueError):  # their messages can quote the password
        raise InputError(f"{name}: that is not a SQLAlchemy URL, such as postgresql://user@host/database.") from None

    @contextmanager
    def explaining() -> Iterator[None]:
        try:
            yield
        except exc.DBAPIError as error:
            if error.connection_invalidated or "locked" in str(error.orig):
                raise
            raise InputError(f"{name}: the database refused it: {quoted(brief(error.orig or error), 300)}") from None

    def rows() -> Iterator[GridRow]:
        with explaining():
            yield from enumerate(result, 1)

    with engine.connect() as connection:  # never committed
        with explaining():
            # Passed to the driver as typed, so that a colon or a percent sign is not taken for a parameter.
            result = connection.execution_options(stream_results=True, no_parameters=True).exec_driver_sql(source.sql)
        if not result.returns_rows:
            raise InputError(f"{name}: the statement returns no rows. Use a SELECT.")
        yield sheet_of(name, list(result.keys()), rows(), keeps_all=True)
