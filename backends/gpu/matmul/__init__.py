"""A matmul whose sums have one order, whatever the shapes."""
