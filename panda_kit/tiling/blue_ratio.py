"""The blue ratio, which is high where nuclei are dense."""

import numpy as np


def compute_blue_ratio(pixels: np.ndarray) -> np.ndarray:
    """Return each 8-bit RGB pixel's ratio: about 17 for white, 22 for stroma, 80 for a nucleus."""
    red, green, blue = (pixels[..., channel].astype(np.float32) for channel in range(3))
    return 100 * blue / (1 + red + green) * 256 / (1 + red + green + blue)
