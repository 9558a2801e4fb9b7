"""Every public function against JAX, from the rows in `tables/`. `-k tables.lax` picks one table."""

import importlib
import pkgutil

import pytest
import tables
from oracle import check, check_refused, mistakes

TABLES = [importlib.import_module(f"tables.{module.name}") for module in pkgutil.iter_modules(tables.__path__)]


def gathered(rows_of):
    return [
        pytest.param(*row.values, id=f"{table.__name__} {row.id}", marks=row.marks)
        for table in TABLES
        for row in rows_of(table)
    ]


@pytest.mark.parametrize(("expression", "mode"), gathered(lambda table: table.ROWS))
def test_matches_jax(expression, mode):
    check(expression, mode)


@pytest.mark.parametrize(("expression", "error"), gathered(lambda table: mistakes(table.MISTAKES)))
def test_a_mistake_is_named(expression, error):
    check_refused(expression, error)
