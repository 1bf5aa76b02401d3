"""Helpers and stand-ins that the tests share. docs/development.md lists them."""

import pkgutil

import pytest

# Makes a failed `assert` in a helper show its values, as it does in a test.
pytest.register_assert_rewrite(
    *(found.name for found in pkgutil.iter_modules(__path__, "support."))
)
