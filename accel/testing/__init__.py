"""A pytest plugin for tests on any vendor's devices and on several ranks, and a conformance suite.

Turn the plugin on with `-p accel.testing.plugin`. docs/testing.md describes how to use it.

A test marked `pytest.mark.distributed` involves three kinds of process:

- pytest's own process collects the test, runs its ordinary fixtures and reports the result
  (`plugin`, `distributed`, `supervisor`).
- The fork server imports torch once, and then forks workers on request (`fork_server`).
- Each worker is one rank, and runs the test's body (`worker`, `steps`). The workers of one job are
  called a team (`team`). Teams are reused between tests (`pool`).
"""
