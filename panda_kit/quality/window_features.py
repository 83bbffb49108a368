"""Texture and colour statistics of small square windows of a slide, for quality control."""

from typing import NamedTuple

import cv2
import numpy as np

from panda_kit.tissue.stains import OPTICAL_DENSITY

WINDOW_SIZE_PX = 32
DIRECTION_COUNT = 8
# Frequency bands in cycles per pixel. At 1.94 µm/px, nuclei lie in the middle and fine bands.
COARSE_BAND = (0.045, 0.12)
MIDDLE_BAND = (0.09, 0.18)
FINE_BAND = (0.18, 0.36)
FINEST_BAND = (0.3, 0.5)
POWER_FLOOR = 0.02  # squared grey levels: about the rounding noise of 8 bits in one band
EPSILON = 1e-6
CHROMA_LAG_PX = 4
MIN_LUMA_STEP = 4  # grey levels


class WindowFeatures(NamedTuple):
    """One array for each statistic, with the windows along its first axis.

    Powers are base-2 logarithms of the green channel's variance in a frequency band, in squared
    grey levels. Densities are optical densities (natural logarithm) above the background's.

    Attributes:
        middle_power: Power in `MIDDLE_BAND`.
        finest_power: Power in `FINEST_BAND`.
        coarse_power: Power in `COARSE_BAND` for each direction, shape (n, 8).
        fine_power: Power in `FINE_BAND` for each direction, shape (n, 8).
        density: Mean density of red, green and blue, shape (n, 3).
        peak_density: Green density of the darkest pixel.
        red_slope: Regression slope of red density on green density.
        blue_slope: Regression slope of blue density on green density.
        colour_noise: Standard deviation, in grey levels, along the least variable colour axis.
            Two stains span only two axes.
        skewness: Absolute skewness of red density. Nuclei make it large.
        peak_width: Red density around the darkest pixel, as a fraction of that pixel's, both
            above the window's mean. It is small if nuclei are no larger than a pixel.
        flat_chroma: Fraction of pixel pairs that differ in luma and have identical chroma.
    """

    middle_power: np.ndarray
    finest_power: np.ndarray
    coarse_power: np.ndarray
    fine_power: np.ndarray
    density: np.ndarray
    peak_density: np.ndarray
    red_slope: np.ndarray
    blue_slope: np.ndarray
    colour_noise: np.ndarray
    skewness: np.ndarray
    peak_width: np.ndarray
    flat_chroma: np.ndarray

    @property
    def directional_sharpness(self) -> np.ndarray:
        """Fine power less coarse power, in the direction in which that is lowest."""
        return (self.fine_power - self.coarse_power).min(axis=1)

    @property
    def finest_sharpness(self) -> np.ndarray:
        """Finest power less middle power."""
        return self.finest_power - self.middle_power


def compute_window_features(
    windows: np.ndarray, background_colour: tuple[int, ...]
) -> WindowFeatures:
    """Measure 8-bit RGB windows of shape (n, 32, 32, 3), scanned on `background_colour`."""
    red, green, _ = (
        channel.reshape(windows.shape[:3])
        for channel in cv2.split(windows.reshape(-1, WINDOW_SIZE_PX, 3))
    )
    background_density = OPTICAL_DENSITY[list(background_colour)]
    power = _compute_band_power(green)

    samples = np.ascontiguousarray(windows[:, ::2, ::2].transpose(0, 3, 1, 2))
    density = cv2.LUT(samples.reshape(len(windows), -1), OPTICAL_DENSITY)
    density = density.reshape(len(windows), 3, -1)
    mean_density = density.mean(axis=2)
    density -= mean_density[..., None]
    covariance = _compute_covariance(density)
    red_variance = covariance[:, 0, 0] + EPSILON
    green_variance = covariance[:, 1, 1] + EPSILON
    red_moment = (density[:, 0] * density[:, 0] * density[:, 0]).mean(axis=1)

    return WindowFeatures(
        middle_power=power[:, 0],
        finest_power=power[:, 1],
        coarse_power=power[:, 2 : 2 + DIRECTION_COUNT],
        fine_power=power[:, 2 + DIRECTION_COUNT :],
        density=mean_density - background_density,
        peak_density=OPTICAL_DENSITY[green.min(axis=(1, 2))] - background_density[1],
        red_slope=covariance[:, 0, 1] / green_variance,
        blue_slope=covariance[:, 2, 1] / green_variance,
        colour_noise=_compute_colour_noise(samples),
        skewness=np.abs(red_moment) / red_variance**1.5,
        peak_width=_compute_peak_width(red, mean_density[:, 0]),
        flat_chroma=_compute_flat_chroma(windows),
    )


def _build_taper() -> np.ndarray:
    """Return weights that fall to zero at a window's edges, where the FFT would see a step."""
    profile = np.hanning(WINDOW_SIZE_PX + 2)[1:-1] ** 0.75
    return np.outer(profile, profile).astype(np.float32)


def _build_band_weights() -> np.ndarray:
    """Return the matrix that maps a flattened power spectrum to the variance in each band."""
    frequencies = np.fft.fftfreq(WINDOW_SIZE_PX)
    frequency_x, frequency_y = np.meshgrid(frequencies, frequencies)
    radius = np.hypot(frequency_x, frequency_y).ravel()
    angle = np.arctan2(frequency_y, frequency_x).ravel()
    bands = [(low <= radius) & (radius < high) for low, high in (MIDDLE_BAND, FINEST_BAND)]
    for low, high in COARSE_BAND, FINE_BAND:
        ring = (low <= radius) & (radius < high)
        for direction in np.arange(DIRECTION_COUNT) * np.pi / DIRECTION_COUNT:
            sector = ring * np.cos(angle - direction) ** 16
            bands.append(sector * ring.sum() / sector.sum())
    return (np.array(bands).T / (WINDOW_SIZE_PX**2 * (_TAPER**2).sum())).astype(np.float32)


_TAPER = _build_taper()
_BAND_WEIGHTS = _build_band_weights()


def _compute_band_power(channel: np.ndarray) -> np.ndarray:
    values = channel.astype(np.float32)
    values -= values.mean(axis=(1, 2), keepdims=True)
    values *= _TAPER
    spectra = np.stack([cv2.dft(window, flags=cv2.DFT_COMPLEX_OUTPUT) for window in values])
    np.square(spectra, out=spectra)
    power = (spectra[..., 0] + spectra[..., 1]).reshape(len(values), -1)
    return np.log2(power @ _BAND_WEIGHTS + POWER_FLOOR)


def _compute_covariance(deviations: np.ndarray) -> np.ndarray:
    return np.einsum("nip,njp->nij", deviations, deviations) / deviations.shape[2]


def _compute_colour_noise(samples: np.ndarray) -> np.ndarray:
    levels = samples.reshape(len(samples), 3, -1).astype(np.float32)
    levels -= levels.mean(axis=2, keepdims=True)
    smallest_variance = np.linalg.eigvalsh(_compute_covariance(levels))[:, 0]
    return np.sqrt(np.abs(smallest_variance))


def _compute_peak_width(red: np.ndarray, mean_density: np.ndarray) -> np.ndarray:
    interior = red[:, 1:-1, 1:-1].reshape(len(red), -1)
    rows, columns = np.divmod(interior.argmin(axis=1), WINDOW_SIZE_PX - 2)
    rows = rows[:, None] + [1, 0, 2, 1, 1]
    columns = columns[:, None] + [1, 1, 1, 0, 2]
    values = red[np.arange(len(red))[:, None], rows, columns]
    excess = OPTICAL_DENSITY[values] - mean_density[:, None]
    return np.clip(excess[:, 1:].mean(axis=1) / np.maximum(excess[:, 0], EPSILON), 0, 1)


def _compute_flat_chroma(windows: np.ndarray) -> np.ndarray:
    """Lossy codecs discard chroma first, which leaves blocks of one hue."""
    rows = np.ascontiguousarray(windows[:, ::4]).reshape(-1, WINDOW_SIZE_PX, 3)
    converted = cv2.cvtColor(rows, cv2.COLOR_RGB2YCrCb)
    steps = cv2.absdiff(converted[:, CHROMA_LAG_PX:], converted[:, :-CHROMA_LAG_PX])
    is_flat = cv2.inRange(steps, (MIN_LUMA_STEP, 0, 0), (255, 0, 0)) > 0
    return is_flat.reshape(len(windows), -1).mean(axis=1)
