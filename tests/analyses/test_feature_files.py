import h5py
import numpy as np
import pytest

from panda_kit.analyses.feature_files import SlideFeatures, read_feature_file, write_feature_file
from panda_kit.errors import KitError

FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)
COORDINATES = np.arange(6).reshape(3, 2) * 512


def write_datasets(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def test_feature_file_round_trips(tmp_path):
    written = SlideFeatures(FEATURES, COORDINATES, {"patch_size_level0": 512}, {"name": "é"})
    write_feature_file(tmp_path / "a.h5", written)
    loaded = read_feature_file(tmp_path / "a.h5")
    np.testing.assert_array_equal(loaded.features, FEATURES)
    np.testing.assert_array_equal(loaded.coordinates, COORDINATES)
    assert loaded.tile_size_level0 == 512
    assert loaded.feature_attributes == {"name": "é"}


def test_read_feature_file_accepts_clam_file_without_attributes(tmp_path):
    path = write_datasets(
        tmp_path / "a.h5", features=FEATURES.astype("f2"), coords=COORDINATES.astype("i4")
    )
    loaded = read_feature_file(path)
    assert (loaded.features.dtype, loaded.coordinates.dtype) == (np.float32, np.int64)
    assert loaded.tile_size_level0 is None


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"coords": COORDINATES}, "no dataset 'features'"),
        ({"features": FEATURES[0], "coords": COORDINATES}, r"got \(4,\)"),
        ({"features": FEATURES, "coords": COORDINATES[:2]}, r"shape \(3, 2\), got \(2, 2\)"),
        ({"features": FEATURES * np.nan, "coords": COORDINATES}, "must be finite"),
        ({"features": "text", "coords": COORDINATES}, "cannot be read"),
    ],
)
def test_read_feature_file_rejects_other_layouts(tmp_path, datasets, message):
    with pytest.raises(KitError, match=f"a.h5: .*{message}"):
        read_feature_file(write_datasets(tmp_path / "a.h5", **datasets))


def test_read_feature_file_rejects_truncated_file(tmp_path):
    path = write_datasets(tmp_path / "a.h5", features=FEATURES, coords=COORDINATES)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(KitError, match="cannot be read as HDF5"):
        read_feature_file(path)
