"""The interface that a vendor implements, and the registry that detects the platform."""
