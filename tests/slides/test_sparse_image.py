"""A SparseImage behaves as the dense array that it represents."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from panda_kit.slides import SparseImage
from panda_kit.slides.assembly import assemble_image
from testing.slide_files import compute_mean_difference, render_core, to_array, zoom_image

MARGIN = 200
boxes = st.tuples(*[st.integers(-60, 100)] * 2, *[st.integers(1, 100)] * 2)


@st.composite
def draw_images(draw):
    """Draw an image with missing blocks, and its dense array with a white margin."""
    width, height, block_width, block_height = (draw(st.integers(4, 90)) for _ in range(4))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    blocks = {}
    dense = np.full((2 * MARGIN, 2 * MARGIN, 3), 255, np.uint8)
    for row, column in np.ndindex(math.ceil(height / block_height), math.ceil(width / block_width)):
        if rng.random() < 0.6:
            blocks[row, column] = rng.integers(0, 256, (block_height, block_width, 3), np.uint8)
            box = column * block_width, row * block_height, block_width, block_height
            get_view(dense, *box)[:] = blocks[row, column]
    dense[MARGIN + height :] = 255
    dense[:, MARGIN + width :] = 255
    return SparseImage(width, height, 1.0, block_width, block_height, blocks), dense


def get_view(dense, x, y, width, height):
    return dense[MARGIN + y :, MARGIN + x :][:height, :width]


@given(draw_images(), boxes)
def test_crop_and_sum_darkness_match_dense_array(images, box):
    image, dense = images
    assert np.array_equal(image.crop(*box), get_view(dense, *box))
    assert image.sum_darkness(*box) == (255 - get_view(dense, *box)).sum()


@given(draw_images(), st.data())
def test_get_window_shows_only_its_box(images, data):
    image, dense = images
    x, y = (data.draw(st.integers(0, side - 1)) for side in (image.width, image.height))
    box = x, y, data.draw(st.integers(1, image.width - x)), image.height - y
    window = image.get_window(*box)
    expected = get_view(dense, *box)
    assert np.array_equal(to_array(window), expected)
    assert window.sum_darkness(-5, -5, 200, 200) == (255 - expected).sum()
    pasted = np.full_like(expected, 255)
    for _, left, top, pixels in window.iter_blocks():
        pasted[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
    assert np.array_equal(pasted, expected)


def test_resample_leaves_no_seams():
    image = SparseImage(1024, 512, 1.0, 1024, 512, {(0, 0): render_core()})
    resampled = to_array(image.resample(2.0, block_size=100))
    assert compute_mean_difference(resampled, zoom_image(render_core(), 0.5)) == 0


@given(
    st.lists(
        st.tuples(
            *[st.sampled_from([0, 100, 512, 1000])] * 2,
            *[st.sampled_from([30, 512, 700])] * 2,
            st.integers(0, 255),
        ),
        max_size=5,
    )
)
def test_assemble_image_keeps_darkest_value_in_any_order(filled_boxes):
    expected = np.full((1100, 1200, 3), 255, np.uint8)
    blocks = []
    for x, y, width, height, value in filled_boxes:
        blocks.append((x, y, np.full((height, width, 3), value, np.uint8)))
        view = expected[y : y + height, x : x + width]
        np.minimum(view, value, out=view)
    assert np.array_equal(to_array(assemble_image(blocks, 1200, 1100, 1.0)), expected)
