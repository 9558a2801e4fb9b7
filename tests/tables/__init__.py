"""The rows of `test_api.py`. Each module has `ROWS`, made by `oracle.cases`, and `MISTAKES`."""
