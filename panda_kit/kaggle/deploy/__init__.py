"""Staging the kit, testing what was staged, and pushing it through the Kaggle API."""
