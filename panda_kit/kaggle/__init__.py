"""Kaggle support: `kernel` runs on Kaggle, and `deploy` calls its API from the user's machine."""
