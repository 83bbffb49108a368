"""Converting stored samples to 8-bit sRGB."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image, ImageCms

from panda_kit.slides.errors import CorruptFileError, UnreadableFileError
from panda_kit.slides.sparse_image import WHITE, SparseImage

RGB_CHANNEL_COLOURS = [0xFF0000, 0x00FF00, 0x0000FF]
ICC_COLOUR_SPACE_FIELD = slice(16, 20)  # in the header of an ICC profile
MAX_SRGB_PROFILE_ERROR = 2  # in 8-bit levels; vendors' sRGB profiles differ by rounding
NEUTRAL_CHROMA = 128
MAX_BACKGROUND_CHROMA = 30  # distance of a bright pixel's Cb and Cr from neutral
MIN_BACKGROUND_LUMA = 170


def check_channels(channel_count: int, dtype: np.dtype | None) -> None:
    """Raise UnreadableFileError unless samples are three channels of uint8 or uint16."""
    if channel_count < 3:
        raise UnreadableFileError(
            "not RGB: a greyscale image, a fluorescence channel or a label mask"
        )
    if dtype is None or dtype.kind != "u" or dtype.itemsize > 2:
        raise UnreadableFileError(
            f"not RGB brightfield: it has {channel_count} channels of {dtype}"
        )
    if channel_count != 3:
        raise UnreadableFileError(
            f"not RGB brightfield: it has {channel_count} channels, as fluorescence has"
        )


def get_rgb_channel_order(channel_colours: Sequence[int | None]) -> list[int]:
    """Return the indices of red, green and blue, given each channel's colour as 0xRRGGBB."""
    if len(channel_colours) == 3 and set(channel_colours) == set(RGB_CHANNEL_COLOURS):
        return [channel_colours.index(colour) for colour in RGB_CHANNEL_COLOURS]
    return list(range(len(channel_colours)))


def count_used_bits(sample_arrays: Iterable[np.ndarray]) -> int:
    """Return 8, 10, 12, 14 or 16: cameras store each in 16-bit samples, and seldom say which."""
    max_value = WHITE
    for samples in sample_arrays:
        max_value = max(max_value, int(samples.max()))
        if max_value.bit_length() > 14:
            break
    return max_value.bit_length() + max_value.bit_length() % 2


def convert_to_uint8(samples: np.ndarray, bit_count: int) -> np.ndarray:
    """Return the highest 8 of the `bit_count` used bits. Larger values saturate."""
    if samples.itemsize == 1:
        return samples
    return np.minimum(samples >> (bit_count - 8), WHITE).astype(np.uint8)


def composite_on_white(rgba: np.ndarray, is_premultiplied: bool = False) -> np.ndarray:
    """Return the RGB image in which transparent pixels are white."""
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = cv2.extractChannel(rgba, 3)
    if alpha.min() == WHITE:
        return rgb
    opacity = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    premultiplied = rgb if is_premultiplied else cv2.multiply(rgb, opacity, scale=1 / 255)
    return cv2.add(premultiplied, cv2.bitwise_not(opacity))


def convert_ycbcr_to_rgb(samples: np.ndarray) -> np.ndarray:
    """Convert full-range uint8 YCbCr of shape (height, width, 3) to RGB."""
    return cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)


def is_ycbcr_content(samples: np.ndarray) -> bool:
    """Return whether uint8 brightfield samples of shape (count, 3) are YCbCr and not RGB.

    The brightest pixels of a slide are nearly white, which is (255, 128, 128) in YCbCr.
    """
    is_bright = samples[:, 0] >= np.percentile(samples[:, 0], 99)
    luma, blue_chroma, red_chroma = np.median(samples[is_bright], axis=0)
    chroma = max(abs(blue_chroma - NEUTRAL_CHROMA), abs(red_chroma - NEUTRAL_CHROMA))
    return bool(luma >= MIN_BACKGROUND_LUMA and chroma <= MAX_BACKGROUND_CHROMA)


def build_srgb_transform(
    icc_profile: bytes | None, mode: str = "RGB"
) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an embedded ICC profile to sRGB.

    Args:
        icc_profile: The profile, or None.
        mode: The Pillow mode of the samples, "RGB" or "CMYK".

    Returns:
        None if there is no profile for `mode`, or if the profile is sRGB already.
    """
    if not icc_profile or icc_profile[ICC_COLOUR_SPACE_FIELD] != mode.ljust(4).encode():
        return None
    try:
        profile = ImageCms.getOpenProfile(io.BytesIO(icc_profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(profile, srgb, mode, "RGB", intent)
    except ImageCms.PyCMSError as error:
        raise CorruptFileError(
            f"its ICC profile is invalid ({error}): remove it, or export the slide again"
        ) from None
    if mode == "RGB" and _is_identity(transform):
        return None
    return transform


def convert_to_srgb(image: SparseImage, icc_profile: bytes | None) -> SparseImage:
    """Return the image converted from `icc_profile` to sRGB. Pure white stays white."""
    transform = build_srgb_transform(icc_profile)
    if transform is None:
        return image
    blocks = image.blocks  # converted in place, so that two copies are never held
    keys_by_array_id: dict[int, list[tuple[int, int]]] = {}
    for key, block in blocks.items():
        keys_by_array_id.setdefault(id(block), []).append(key)
    for keys in keys_by_array_id.values():
        blocks.update(dict.fromkeys(keys, _convert_block(blocks[keys[0]], transform)))
    return replace(image, blocks=blocks)


def _convert_block(block: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    if block.strides[0] == 0:  # one colour, stored as a broadcast row
        return np.broadcast_to(_convert_block(block[:1].copy(), transform), block.shape)
    converted = _apply_transform(block, transform)
    # Pure white marks pixels that were not scanned, and must match the absent blocks.
    is_white = cv2.inRange(block, (WHITE,) * 3, (WHITE,) * 3)
    return converted | cv2.cvtColor(is_white, cv2.COLOR_GRAY2RGB)


def _apply_transform(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    return np.asarray(transform.apply(Image.fromarray(pixels)))


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    values = np.arange(45, WHITE + 1, 30, dtype=np.uint8)
    colours = np.stack(np.meshgrid(values, values, values), axis=-1).reshape(1, -1, 3)
    error = cv2.absdiff(_apply_transform(colours, transform), colours)
    return bool(error.max() <= MAX_SRGB_PROFILE_ERROR)
