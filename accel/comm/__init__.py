"""The `Communicator` (one process group's state), the `Reducer` interface, and dispatch to it."""
