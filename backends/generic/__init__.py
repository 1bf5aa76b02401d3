"""The reducers and the attention backend that every platform inherits."""
