"""The fused GPU path: backbones rewritten to move fewer bytes, and compiled."""
