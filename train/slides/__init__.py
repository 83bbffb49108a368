"""The pipeline that trains an ensemble on whole slides and their grades."""
