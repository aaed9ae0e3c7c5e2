"""The public functions' signatures and docstrings, one file each. Import them from `dpaudit`."""
