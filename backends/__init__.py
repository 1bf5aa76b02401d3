"""One package per vendor, imported as `accel.backends`."""
