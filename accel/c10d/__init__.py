"""The torch.distributed front end: the backend named "accel", and the DDP hook."""
