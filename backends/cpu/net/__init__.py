"""Collective algorithms over gloo send/recv, for ranks that cannot all share memory."""
