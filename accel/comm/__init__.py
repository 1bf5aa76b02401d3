"""One process group's state: the order of its calls, its failures and its reducers."""
