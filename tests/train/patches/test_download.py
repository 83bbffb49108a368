import csv
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from panda_kit.errors import KitError
from panda_kit.execution.time_budget import TimeBudget
from panda_kit.files import compute_sha256
from panda_kit.slides.patches import read_patches
from panda_kit.tables import write_table
from tests.train.patches.synthetic_patches import TABLE_HEADER, write_patches, write_region
from train.patches.download import ensure_patches
from train.patches.regions import read_region_patches
from train.patches.spec import PatchDataSpec
from train.recipe import RECIPE_DIRECTORY, load_recipe

URL_TABLE_HEADER = ("address", *TABLE_HEADER[1:], "sha256")


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_identities(directory):
    return [patch.identity for patch in read_patches(directory / "labels.csv", 2.0)]


@pytest.fixture
def served_directory(tmp_path):
    return write_patches(tmp_path / "served")


@pytest.fixture
def server_url(served_directory):
    handler = partial(SimpleHTTPRequestHandler, directory=served_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def data_spec(served_directory, server_url, tmp_path):
    rows = (
        [f"{server_url}/{file}", *cells, compute_sha256(served_directory / file)]
        for file, *cells in map(dict.values, read_csv_rows(served_directory / "labels.csv"))
    )
    write_table(tmp_path / "urls.csv", URL_TABLE_HEADER, rows)
    return PatchDataSpec(addresses=str(tmp_path / "urls.csv"))


@pytest.mark.parametrize(("content", "reason"), [(b"x", "checksum must be"), (None, "404")])
def test_ensure_patches_resumes_failed_download(
    served_directory, data_spec, tmp_path, content, reason
):
    directory = tmp_path / "new"
    expected = read_identities(served_directory)
    last_path = served_directory / "7-7.png"
    backup_path = last_path.rename(tmp_path / "backup")
    if content:
        last_path.write_bytes(content)
    with pytest.raises(KitError, match=f"7-7.png: .*{reason}"):
        ensure_patches(directory, data_spec, TimeBudget())
    assert not (directory / "labels.csv").exists()

    backup_path.replace(last_path)
    (served_directory / "0-0.png").unlink()  # a finished file must not be requested again
    ensure_patches(directory, data_spec, TimeBudget())
    assert read_identities(directory) == expected


def test_ensure_patches_adds_regions_to_existing_patches(served_directory, server_url, tmp_path):
    directory = write_patches(tmp_path / "existing")
    region_path = write_region(served_directory / "region.png", "pattern4", 200)
    row = [f"{server_url}/region.png", "pattern4", 1.94, "c", "r", compute_sha256(region_path)]
    write_table(tmp_path / "urls.csv", URL_TABLE_HEADER, [row])
    data = PatchDataSpec(regions="regions.csv", region_addresses=str(tmp_path / "urls.csv"))
    ensure_patches(directory, data, TimeBudget())
    patches = read_region_patches(directory / "regions.csv", load_recipe("starter").tiling)
    assert {(patch.label, patch.source, patch.slide) for patch in patches} == {
        ("pattern4", "c", "r")
    }


def test_ensure_patches_rejects_directory_with_other_files(data_spec, tmp_path):
    with pytest.raises(KitError, match="pass a new directory as --data"):
        ensure_patches(tmp_path, data_spec, TimeBudget())
    assert not (tmp_path / "fetched").exists()


def test_ensure_patches_rejects_missing_regions_without_urls(served_directory):
    with pytest.raises(KitError, match=r"has no regions\.csv"):
        ensure_patches(served_directory, PatchDataSpec(regions="regions.csv"), TimeBudget())


def test_ensure_patches_rejects_file_url(tmp_path):
    url_table_path = tmp_path / "urls.csv"
    row = [url_table_path.as_uri(), "benign", 1, "a", "0" * 64]
    write_table(url_table_path, ["address", "label", "mpp", "source", "sha256"], [row])
    with pytest.raises(KitError, match="row 2: address must be an http or https URL"):
        ensure_patches(tmp_path / "new", PatchDataSpec(addresses=str(url_table_path)), TimeBudget())


def test_shipped_url_table_lists_reference_patches(shared):
    shipped_rows = {row["sha256"]: row for row in read_csv_rows(RECIPE_DIRECTORY / "starter.csv")}
    for expected in read_csv_rows(shared / "data/patches/labels.csv"):
        row = shipped_rows.pop(expected["sha256"])
        assert unquote(row["address"]).endswith("/{repo}/{commit}/{path}".format(**expected))
        assert all(row[column] == expected[column] for column in TABLE_HEADER[1:])
    assert not shipped_rows
