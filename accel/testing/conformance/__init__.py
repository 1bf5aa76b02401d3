"""The pytest suite that `accel conformance` runs to validate a platform on real devices.

Each test is called a check. Its name becomes the title of a row in the report.
"""
