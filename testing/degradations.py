"""Ways in which a scan can be degraded. Images are 8-bit RGB at 1.94 µm/px."""

import cv2
import numpy as np

MICRONS_PER_PIXEL = 1.94


def apply_defocus(pixels, sigma_microns):
    return cv2.GaussianBlur(pixels, (0, 0), sigma_microns / MICRONS_PER_PIXEL)


def apply_motion_blur(pixels, length_microns, angle_degrees=30):
    length_px = length_microns / MICRONS_PER_PIXEL
    radius = int(length_px / 2) + 1
    offsets = np.linspace(-0.5, 0.5, 200) * length_px * np.exp(1j * np.radians(angle_degrees))
    rows = np.rint(radius + offsets.imag).astype(int)
    columns = np.rint(radius + offsets.real).astype(int)
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    np.add.at(kernel, (rows, columns), 1)
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())


def scale_density(pixels, factor):
    """Multiply the optical density by `factor`, as a weaker or a stronger stain does."""
    transmittance = np.maximum(np.arange(256), 0.5) / 255
    return cv2.LUT(pixels, np.rint(255 * transmittance**factor).astype(np.uint8))


def compress_jpeg(pixels, quality):
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def misstate_pixel_size(pixels, factor):
    """Return what is read at 1.94 µm/px if the stated pixel size is `factor` times the true one."""
    interpolation = cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC
    return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=interpolation)


def rotate_hue(pixels, degrees):
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(degrees * 256 / 360) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def add_noise(pixels, sigma_levels):
    """Add independent Gaussian noise to each channel, except on pure white."""
    is_scanned = cv2.inRange(pixels, (255, 255, 255), (255, 255, 255)) == 0
    values = pixels[is_scanned]
    noise = np.random.default_rng(0).standard_normal(values.shape, np.float32) * sigma_levels
    noisy = pixels.copy()
    noisy[is_scanned] = np.clip(np.rint(values + noise), 0, 255)
    return noisy


def swap_red_and_blue(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)


def decode_as_ycbcr(pixels):
    """Convert RGB as if it were YCbCr, which gives the magenta image of a mislabelled file."""
    return cv2.cvtColor(np.ascontiguousarray(pixels[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)


def blend_by_area(pixels, degraded, fraction):
    """Take `fraction` of the tissue from `degraded`, starting at one end of the longer side."""
    is_tissue = pixels[..., 1] < 220
    _, _, width, height = cv2.boundingRect(is_tissue.view(np.uint8))
    is_upright = height >= width
    areas = np.cumsum(is_tissue.sum(axis=1 if is_upright else 0))
    end = np.searchsorted(areas, fraction * areas[-1])
    region = np.s_[:end] if is_upright else np.s_[:, :end]
    blended = pixels.copy()
    blended[region] = degraded[region]
    return blended


def render_purple_noise(sigma_px, channel_count):
    """Return smoothed Gaussian noise in the colour of H&E, with 1 or 3 independent channels."""
    shape = (400, 400, channel_count)
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    noise = cv2.GaussianBlur(noise, (0, 0), sigma_px).reshape(shape)
    return np.clip((170, 100, 180) + 25 * noise / noise.std(), 0, 255).astype(np.uint8)


def render_blood(plasma_colour=(235, 170, 195), cell_colour=(205, 45, 95)):
    """Return a drawing of a clot: red discs of about 8 µm without nuclei."""
    pixels = np.full((400, 400, 3), plasma_colour, np.uint8)
    for x, y in np.random.default_rng(0).integers(0, 400, (5000, 2)).tolist():
        cv2.circle(pixels, (x, y), 2, cell_colour, -1, cv2.LINE_AA)
    return add_noise(pixels, 2)


def render_pen_stroke(colour=(150, 60, 170)):
    """Return a stroke of violet pen, which has the hue of the stains, on a blank slide."""
    pixels = np.full((600, 900, 3), 255, np.uint8)
    cv2.line(pixels, (100, 150), (800, 450), colour, 160)
    return add_noise(apply_defocus(pixels, 6), 2)
