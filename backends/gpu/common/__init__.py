"""Helpers that all of the GPU code shares."""
