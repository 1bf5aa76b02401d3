"""GPU memory that the ranks of a host map from each other, and its failure detection."""
