"""Networks that map tiles to logits: a timm backbone, poolings, layers and a head.

`spec`, `presets` and `tta` do not import torch. The attribute names of every module are the tensor
names in stored bundles, so they must not change.
"""
