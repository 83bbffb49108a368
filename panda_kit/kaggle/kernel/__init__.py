"""The code that runs inside a Kaggle kernel: the visible, hidden and training runs."""
