"""Quick-reduce: all-reduce in one kernel, over memory that a host's GPUs map from each other."""
