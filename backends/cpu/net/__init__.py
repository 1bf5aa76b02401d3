"""Collective algorithms over a gloo link, for ranks that cannot all share memory."""
