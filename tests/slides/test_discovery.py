"""Every slide gets exactly one reference, and other files are counted as skipped."""

import os
import shutil
import sys
import unicodedata

import pydicom
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from panda_kit.errors import FailureKind, KitError, SlideError
from panda_kit.slides import discover_slides, find_slides
from testing import format_files, scanner_files
from testing.slide_files import render_core, render_label, write_tiff

PIXELS = render_core()[128:384, 384:640]
ANNOTATION_CLASS = uid.MicroscopyBulkSimpleAnnotationsStorage


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "slides").mkdir()
    return tmp_path / "slides"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def write_ids(directory, *lines):
    path = directory.parent / "ids.csv"
    path.write_text("\n".join(lines), "utf-8")
    return path


def list_ids(*arguments):
    return [slide.image_id for slide in find_slides(*arguments)]


def list_skipped_names(directory):
    return sorted(path.name for path in discover_slides(directory).skipped_paths)


def test_find_slides_accepts_any_name_and_subdirectory(directory):
    create_files(directory, "A.TIF", "b 1.2.svs", "café.ndpi")
    create_files(directory, "x/007.png", "x/y.z/A.tiff", "x/NA.JPG")
    assert list_ids(directory) == ["A", "b 1.2", "café", "x/007", "x/NA", "x/y.z/A"]


def test_discover_slides_counts_other_files_and_associated_images(directory):
    hidden = "._a.tiff", "Thumbs.db", ".DS_Store", "__MACOSX/a.svs", ".trash/b.svs"
    skipped = [
        *("a.xml", "notes.txt", "tiff", "other.zip", "label.png", "macros/a_macro.jpg"),
        *("a_label.jpg", "a.macro.png", "a.svs.png", "a_mask.tiff"),
        *("previews/a.preview.png", "previews/a.svs.preview.png"),
    ]
    create_files(directory, "a.svs", "train_label_masks/a_mask.tiff", *hidden, *skipped)
    assert list_ids(directory) == ["a"]
    assert list_skipped_names(directory) == sorted(name.split("/")[-1] for name in skipped)


def test_find_slides_reports_ambiguous_stem_unless_table_chooses(directory):
    create_files(directory, "a.svs", "a.tiff", "b.tiff")
    ambiguous, unique = find_slides(directory)
    assert ambiguous.failure.kind == FailureKind.AMBIGUOUS_ID
    assert ambiguous.failure.reason == "ambiguous: a.svs and a.tiff have the same id"
    assert unique.failure is None
    by_stem, by_name = find_slides(directory, write_ids(directory, "image_id", "a", "a.tiff"))
    assert by_stem.failure == ambiguous.failure
    assert (by_name.failure, by_name.path.name) == (None, "a.tiff")
    with pytest.raises(SlideError) as raised:
        ambiguous.open()
    assert raised.value.kind == FailureKind.AMBIGUOUS_ID


def test_find_slides_counts_multi_file_slide_once(directory):
    create_files(directory, "m.mrxs", "m/preview1.jpg", "v0.jpg", "v_map.jpg", "one/.keep")
    create_files(directory, "o.vsi", "_o_/stack1/frame_t.tif", "z.dzi", "z_files/9/0_0.jpeg")
    (directory / "v.vms").write_text("[V]\nImageFile=v0.jpg\nMapFile=v_map.jpg\n")
    for name in "d1.dcm", "d2.dcm", "one/x.dcm":
        format_files.write_dicom(directory / name, PIXELS)
    format_files.write_ome_zarr(directory / "unsuffixed", [PIXELS], axes="cyx")
    slides = find_slides(directory)
    assert {slide.image_id: len(slide.series_paths) for slide in slides} == {
        **{"d1-0": 2, "d2-0": 2, "one": 2},
        **{"m": 0, "o": 0, "unsuffixed": 0, "v": 0, "z": 0},
    }
    assert list_skipped_names(directory) == []
    assert find_slides(directory, write_ids(directory, *list_ids(directory))) == slides
    assert list_ids(directory / "unsuffixed") == ["unsuffixed"]


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("a.vsi", "bioformats2raw"),
        ("a.isyntax", "isyntax2raw"),
        ("a.kfb", "scanner's software"),
        ("a.bmp", "vips tiffsave"),
        ("a.zarr.zip", "unzip"),
        ("_a_/stack1/frame_t.ets", ".vsi file"),
        ("a.zarr/0/0", "Copy the hidden files"),
        ("a/Slidedat.ini", "a.mrxs is missing"),
    ],
)
def test_find_slides_gives_unreadable_format_a_remedy(directory, name, remedy):
    create_files(directory, name)
    (slide,) = find_slides(directory)
    with pytest.raises(SlideError, match=remedy):
        slide.open()


def test_find_slides_recognises_content_under_any_name(directory):
    write_tiff(directory / "scan", PIXELS)
    write_tiff(directory / "scan2.001", PIXELS)
    os.mkfifo(directory / "pipe")
    slides = find_slides(directory)
    assert [(s.image_id, s.open().format) for s in slides] == [
        ("scan", "TIFF"),
        ("scan2.001", "TIFF"),
    ]


def test_find_slides_skips_dicom_objects_that_are_not_slides(directory):
    case_directory = directory / "case"
    case_directory.mkdir()
    level = pydicom.dcmread(format_files.write_dicom(case_directory / "a.dcm", PIXELS))
    format_files.write_dicom_object(case_directory / "0.dcm", ANNOTATION_CLASS)
    format_files.write_dicom_object(
        case_directory / "1.2.3", uid.SegmentationStorage, level.SeriesInstanceUID
    )
    level.SeriesInstanceUID = uid.generate_uid()
    level.save_as(case_directory / "detached-label.dcm")
    (slide,) = find_slides(directory)
    assert (slide.image_id, slide.open().width) == ("case", 256)
    assert list_skipped_names(directory) == ["0.dcm", "1.2.3", "detached-label.dcm"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_find_slides_reads_dicomdir_file_set(directory, tmp_path):
    file_set = FileSet()
    for name in "a", "b":
        format_files.write_dicom(tmp_path / f"{name}.dcm", PIXELS)
    for path in sorted(tmp_path.glob("*.dcm")):
        dataset = pydicom.dcmread(path)
        dataset.update({"PatientID": "1", "StudyID": "1", "SeriesNumber": 1, "InstanceNumber": 1})
        dataset.update({"StudyDate": "20200101", "StudyTime": "1200"})
        file_set.add(dataset)
    file_set.write(directory)
    slides = find_slides(directory / "DICOMDIR")
    assert [slide.open().width for slide in slides] == [256, 256]
    assert slides == find_slides(directory)
    assert list_skipped_names(directory) == ["DICOMDIR"]


def test_find_slides_keeps_dicom_label_without_levels(directory):
    series_uid = uid.generate_uid()
    format_files.write_dicom_instance(
        directory / "a.dcm", [render_label()], series_uid, 20, image_type="LABEL"
    )
    (slide,) = find_slides(directory)
    with pytest.raises(SlideError, match="only a label"):
        slide.open()


def test_find_slides_reports_missing_pydicom_in_one_row(directory, monkeypatch):
    create_files(directory, "a.tiff", "d/0.dcm", "d/1.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    tiff, dicom = find_slides(directory)
    assert tiff.failure is None
    assert (dicom.image_id, dicom.failure.kind) == ("d", FailureKind.MISSING_LIBRARY)
    assert "pip install pydicom" in dicom.failure.reason


def test_find_slides_ignores_link_to_parent(directory):
    create_files(directory, "x/a.tiff")
    (directory / "x/up").symlink_to(directory)
    assert list_ids(directory) == ["x/a"]


def test_find_slides_reports_unlistable_subdirectory(directory, monkeypatch):
    create_files(directory, "a.tiff", "locked/b.tiff")
    scandir = os.scandir

    def deny_locked_directory(path):
        if path == directory / "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    _, locked = find_slides(directory)
    assert locked.image_id == "locked/"
    assert "Permission denied" in locked.failure.reason


def test_find_slides_follows_ids_table_and_reports_missing(directory):
    decomposed_name = unicodedata.normalize("NFD", "é.tiff")
    create_files(directory, "007.tiff", "7.tiff", "1e5.tiff", "NA.tiff", "x/b.ome.tif")
    create_files(directory, decomposed_name, "../c.tiff")
    requested_ids = ["NA", "gone", "1e5", "007", "x\\b", "é", "../c"]
    slides = find_slides(directory, write_ids(directory, "image_id", *requested_ids))
    assert [slide.image_id for slide in slides] == requested_ids
    assert [slide.failure.kind if slide.failure else slide.path.name for slide in slides] == [
        *("NA.tiff", FailureKind.NOT_FOUND, "1e5.tiff", "007.tiff", "b.ome.tif"),
        *(decomposed_name, FailureKind.NOT_FOUND),
    ]


def test_find_slides_prefers_table_mpp_and_carries_options(directory):
    create_files(directory, "a.png", "b.png")
    ids = write_ids(directory, "image_id,mpp,patient_id", "a,0.25,p1", "b,,p2")
    slides = find_slides(directory, ids, 0.5, "fallback")
    assert [(s.microns_per_pixel, s.patient_id, s.mpp_policy) for s in slides] == [
        (0.25, "p1", "fallback"),
        (0.5, "p2", "fallback"),
    ]


@pytest.mark.parametrize(
    ("policy", "message"), [("override", "needs --mpp"), ("trust", "got 'trust'")]
)
def test_find_slides_rejects_unusable_mpp_policy(directory, policy, message):
    create_files(directory, "a.png")
    with pytest.raises(KitError, match=message):
        find_slides(directory, None, None, policy)


def test_find_slides_reads_competition_directory(directory):
    create_files(directory, "train_images/t.tiff")
    assert list_ids(directory) == list_ids(directory / "train_images/t.tiff") == ["t"]
    create_files(directory, "test_images/a.tiff", "test_images/b.tiff")
    (directory / "test.csv").write_text("image_id,data_provider\nb,radboud\na,radboud\n")
    assert list_ids(directory) == ["b", "a"]


@pytest.mark.parametrize("images", ["train_images", "test_images"])
def test_find_slides_includes_slides_beside_competition_images(directory, images):
    create_files(directory, f"{images}/t.tiff", f"{images}/a.tiff", "a.svs", "more/b.svs")
    assert list_ids(directory) == [f"{images}/a", "t", "a", "more/b"]
    slides = find_slides(directory, write_ids(directory, "image_id", "more/b", "t"))
    assert [slide.path.name for slide in slides if not slide.failure] == ["b.svs", "t.tiff"]


def test_find_slides_rejects_empty_or_missing_input(directory):
    with pytest.raises(KitError, match="no slides found"):
        find_slides(directory)
    with pytest.raises(KitError, match="no such file or directory"):
        find_slides(directory / "gone")


def test_signatures_change_with_any_file_of_slide(directory):
    scanner_files.write_mirax(directory / "m.mrxs", PIXELS)
    format_files.write_dicom(directory / "d.dcm", PIXELS)
    format_files.write_ome_zarr(directory / "z.zarr", [PIXELS], axes="cyx")
    parts = "d-1.dcm", "m/Data0000.dat", "z.zarr/0/1.0.0"
    for slide, part in zip(find_slides(directory), parts, strict=True):
        stat_signature = slide.get_stat_signature()
        signature = slide.compute_signature()
        assert slide.get_stat_signature() == stat_signature
        assert slide.compute_signature() == signature
        os.utime(directory / part, (1, 1))
        assert slide.get_stat_signature() != stat_signature
        assert slide.compute_signature() != signature


def test_compute_signature_depends_on_path_and_content(directory, tmp_path, monkeypatch):
    path = write_tiff(directory / "1.tiff", PIXELS)
    os.utime(path, (1, 1))
    (slide,) = find_slides(directory)
    (copy,) = find_slides(shutil.copytree(directory, tmp_path / "copy"))
    signature = slide.compute_signature()
    assert copy.get_stat_signature() == f"{path.stat().st_size}:1000000000"
    assert copy.compute_signature() != signature
    monkeypatch.chdir(directory)
    assert find_slides(path.relative_to(directory))[0].compute_signature() == signature
    os.utime(write_tiff(path, PIXELS[::-1]), (1, 1))
    assert slide.get_stat_signature() == copy.get_stat_signature()
    assert slide.compute_signature() != signature
