"""Helpers and stand-ins that the tests share. docs/development.md lists them."""
