"""The public collectives, in eager mode and under torch.compile."""
