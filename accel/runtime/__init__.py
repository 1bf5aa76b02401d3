"""Starts and ends jobs, process groups and local processes."""
