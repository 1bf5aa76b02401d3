"""The checks behind `accel conformance`."""
