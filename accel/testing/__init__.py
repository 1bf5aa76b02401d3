"""A pytest plugin for tests on any vendor's devices and on several ranks, and a conformance suite.

Turn the plugin on with `-p accel.testing.plugin`.
"""
