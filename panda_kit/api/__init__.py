"""The Python API: `Grader`, and the `Grade` that it returns."""
