"""Point-to-point messages over gloo, with timeouts and failure detection."""
