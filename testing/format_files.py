"""CZI, OME-Zarr, JPEG 2000 and DICOM slides, written with each format's own library."""

import functools
import math

import imagecodecs
import numpy as np
import pydicom
import zarr
from pydicom import uid
from pydicom.encaps import encapsulate
from pylibCZIrw import czi

from panda_kit.slides.synthetic import PANDA_LEVEL1_MPP
from testing.slide_files import TILE_SIZE, render_label, split_into_tiles, zoom_image

CZI_SUBBLOCK_SIZE = 400  # px; not a power of two, as a camera's frame is not
# For each transfer syntax, the frame encoder and the photometric interpretation.
DICOM_CODECS = {
    uid.JPEGBaseline8Bit: (functools.partial(imagecodecs.jpeg8_encode, level=95), "YBR_FULL_422"),
    uid.JPEGLSLossless: (imagecodecs.jpegls_encode, "RGB"),
    uid.JPEGLosslessSV1: (
        functools.partial(
            imagecodecs.jpeg8_encode, lossless=True, colorspace="RGB", outcolorspace="RGB"
        ),
        "RGB",
    ),
    uid.JPEG2000Lossless: (
        functools.partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True),
        "YBR_RCT",
    ),
    uid.JPEG2000: (
        functools.partial(imagecodecs.jpeg2k_encode, level=45, codecformat="j2k"),
        "YBR_ICT",
    ),
    uid.JPEGLSNearLossless: (functools.partial(imagecodecs.jpegls_encode, level=1), "RGB"),
    uid.HTJ2KLossless: (functools.partial(imagecodecs.htj2k_encode, reversible=True), "YBR_RCT"),
}


def write_czi(path, scenes, mpp=PANDA_LEVEL1_MPP, compression="zstd1:ExplicitLevel=1"):
    """Write a CZI file. `scenes` maps each scene's (x, y) to a list of its focal planes."""
    with czi.create_czi(str(path), compression_options=compression) as writer:
        for scene_index, ((left, top), planes) in enumerate(scenes.items()):
            for z, pixels in enumerate(planes):
                for y in range(0, pixels.shape[0], CZI_SUBBLOCK_SIZE):
                    for x in range(0, pixels.shape[1], CZI_SUBBLOCK_SIZE):
                        subblock = pixels[y:, x:, ::-1][:CZI_SUBBLOCK_SIZE, :CZI_SUBBLOCK_SIZE]
                        writer.write(
                            np.ascontiguousarray(subblock),
                            location=(left + x, top + y),
                            plane={"T": 0, "C": 0, "Z": z},
                            scene=scene_index,
                        )
        writer.write_metadata(scale_x=mpp * 1e-6, scale_y=mpp * 1e-6)
    return path


def write_zarr_metadata(group, axes, downsamples, mpp, name="slide", **attributes):
    """Describe a group as OME-Zarr 0.4 or 0.5, according to its Zarr format."""
    axis_types = {"t": {"type": "time"}, "c": {"type": "channel"}}
    datasets = [
        {
            "path": str(index),
            "coordinateTransformations": [
                {"type": "scale", "scale": [mpp * downsample if a in "yx" else 1 for a in axes]}
            ],
        }
        for index, downsample in enumerate(downsamples)
    ]
    space = {"type": "space", "unit": "micrometer"}
    multiscale = {
        "name": name,
        "axes": [{"name": axis, **axis_types.get(axis, space)} for axis in axes],
        "datasets": datasets,
    }
    if group.metadata.zarr_format == 2:
        group.attrs.update(multiscales=[multiscale | {"version": "0.4"}], **attributes)
    else:
        group.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale], **attributes}


def write_ome_zarr(
    path, planes, zarr_format=2, axes="tczyx", mpp=PANDA_LEVEL1_MPP, shards=None, **attributes
):
    """Write focal planes as an OME-Zarr image with two levels. `axes` is a subset of tczyx."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    downsamples = 1, 4
    for index, downsample in enumerate(downsamples):
        stack = np.stack([zoom_image(plane, 1 / downsample) for plane in planes])
        data = np.moveaxis(stack, 3, 0)[None]
        data = data[tuple(slice(None) if axis in axes else 0 for axis in "tczyx")]
        leading_chunks = (1,) * (data.ndim - 2)
        group.create_array(
            str(index),
            data=data,
            chunks=(*leading_chunks, TILE_SIZE, TILE_SIZE),
            shards=shards and (*leading_chunks, *shards),
        )
    write_zarr_metadata(group, axes, downsamples, mpp, **attributes)
    return path


def write_bioformats2raw(path, pixels):
    """Write the layout of `bioformats2raw`: one series for the slide, and one for the label."""
    zarr.open_group(path, mode="w", zarr_format=2).attrs["bioformats2raw.layout"] = 3
    write_ome_zarr(path / "0", [pixels])
    write_ome_zarr(path / "1", [render_label()], name="label image")
    return path


def write_jpeg2000(path, pixels, **options):
    """Write a lossless JP2 file, or a raw codestream, with no pixel size."""
    codec_format = "jp2" if path.suffix == ".jp2" else "j2k"
    options = {"codecformat": codec_format, "reversible": True} | options
    path.write_bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(pixels), **options))
    return path


def write_dicom(path, pixels, **options):
    """Write a series: a label, which gets the name `path`, and two levels beside it.

    `pixels` is an image or a list of focal planes. `options` go to `write_dicom_instance`.
    """
    planes = pixels if isinstance(pixels, list) else [pixels]
    series_uid = uid.generate_uid(entropy_srcs=[str(path)])
    write_dicom_instance(path, [render_label()], series_uid, 20, image_type="LABEL")
    for index in 0, 1:
        level_planes = [zoom_image(plane, 1 / 2**index) for plane in planes]
        level_path = path.with_name(f"{path.stem}-{index}{path.suffix}")
        mpp = PANDA_LEVEL1_MPP * 2**index
        write_dicom_instance(level_path, level_planes, series_uid, mpp, **options)
    return path


def write_dicom_instance(
    path,
    planes,
    series_uid,
    mpp,
    *,
    image_type="VOLUME",
    is_minimal=False,
    icc_profile=None,
    origin_mm=25,
    **options,
):
    """Write one level or label. Other `options` go to `set_dicom_frames`."""
    height, width, _ = planes[0].shape
    dataset = make_dicom_dataset(width, height, series_uid, mpp, image_type)
    dataset.TotalPixelMatrixFocalPlanes = len(planes)
    if is_minimal:  # all that OpenSlide needs, and too little for wsidicom
        del dataset.StudyInstanceUID, dataset.ImagedVolumeWidth, dataset.ImagedVolumeHeight
    if icc_profile:
        dataset.OpticalPathSequence[0].ICCProfile = icc_profile
    dataset.TotalPixelMatrixOriginSequence[0].XOffsetInSlideCoordinateSystem = origin_mm
    frames = [tile for plane in planes for tile in split_into_tiles(plane)]
    set_dicom_frames(dataset, frames if image_type == "VOLUME" else planes, **options)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_dicom_dataset(width, height, series_uid, mpp, image_type="VOLUME"):
    """Return the header of a whole-slide image with one focal plane, without its frames."""
    dataset = _make_item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID=uid.generate_uid(entropy_srcs=[series_uid]),
        SeriesInstanceUID=series_uid,
        FrameOfReferenceUID=uid.generate_uid(entropy_srcs=[series_uid, "frame"]),
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", image_type, "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        TotalPixelMatrixFocalPlanes=1,
        ImagedVolumeWidth=width * mpp / 1000,
        ImagedVolumeHeight=height * mpp / 1000,
        ImagedVolumeDepth=1,
        ImageOrientationSlide=[0, -1, 0, -1, 0, 0],
        NumberOfOpticalPaths=1,
        OpticalPathSequence=[_make_item(OpticalPathIdentifier="0")],
        TotalPixelMatrixOriginSequence=[
            _make_item(XOffsetInSlideCoordinateSystem=25, YOffsetInSlideCoordinateSystem=50)
        ],
    )
    measures = _make_item(
        PixelSpacing=[f"{mpp / 1000:.6f}"] * 2, SliceThickness=0.001, SpacingBetweenSlices=0.001
    )
    dataset.SharedFunctionalGroupsSequence = [_make_item(PixelMeasuresSequence=[measures])]
    return dataset


def set_dicom_frames(dataset, frames, syntax=uid.ExplicitVRLittleEndian, photometric="RGB"):
    """Store frames in a transfer syntax. `photometric` applies to uncompressed frames."""
    bit_count = 8 * frames[0].itemsize
    stack = np.stack(frames[:1] if syntax in DICOM_CODECS else frames)
    dataset.set_pixel_data(stack, photometric, bit_count, generate_instance_uid=False)
    dataset.NumberOfFrames = len(frames)
    if syntax == uid.RLELossless:
        dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    elif syntax in DICOM_CODECS:
        encode, dataset.PhotometricInterpretation = DICOM_CODECS[syntax]
        distinct_frames = {id(frame): frame for frame in frames}
        encoded = {key: encode(np.ascontiguousarray(f)) for key, f in distinct_frames.items()}
        dataset.PixelData = encapsulate([bytes(encoded[id(frame)]) for frame in frames])
        dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = syntax


def write_sparse_dicom(path, pixels):
    """Write one TILED_SPARSE level without its white tiles, and with the others reversed."""
    height, width, _ = pixels.shape
    dataset = make_dicom_dataset(width, height, uid.generate_uid(), PANDA_LEVEL1_MPP)
    dataset.DimensionOrganizationType = "TILED_SPARSE"
    dataset.PerFrameFunctionalGroupsSequence = []
    frames = []
    for index, tile in reversed(list(enumerate(split_into_tiles(pixels)))):
        if tile.min() < 255:
            row, column = divmod(index, math.ceil(width / TILE_SIZE))
            position = _make_item(
                ColumnPositionInTotalImagePixelMatrix=column * TILE_SIZE + 1,
                RowPositionInTotalImagePixelMatrix=row * TILE_SIZE + 1,
                ZOffsetInSlideCoordinateSystem=0,
            )
            group = _make_item(PlanePositionSlideSequence=[position])
            dataset.PerFrameFunctionalGroupsSequence.append(group)
            frames.append(tile)
    set_dicom_frames(dataset, frames, uid.JPEGLSLossless)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_dicom_object(path, class_uid, series_uid=None):
    """Write an object that has no pixels, such as an annotation."""
    dataset = _make_item(
        SOPClassUID=class_uid,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=series_uid or uid.generate_uid(),
    )
    dataset.ensure_file_meta()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def _make_item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset
