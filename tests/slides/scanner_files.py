"""Small files in scanners' formats, each at 0.5 µm/px."""

import struct

import numpy as np
import tifffile
from PIL import Image, ImageCms
from pydicom import Dataset, FileMetaDataset, uid

SCALE = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
TILED = {"tile": (128, 128), "compression": "zlib", "metadata": None}
OME = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **{**SCALE, **TILED, **options})


def write_dicom(folder, rgb, stem="level"):
    """Two levels, each a file of one uncompressed frame."""
    folder.mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid(entropy_srcs=[str(folder), stem])
    for number, pixels in enumerate((rgb, rgb[::2, ::2])):
        level, measures, shared = Dataset(), Dataset(), Dataset()
        level.file_meta = FileMetaDataset()
        level.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        level.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
        level.SOPInstanceUID = uid.generate_uid(entropy_srcs=[series, str(number)])
        level.SeriesInstanceUID = series
        level.ImageType = ["DERIVED" if number else "ORIGINAL", "PRIMARY", "VOLUME"]
        level.ImageType.append("RESAMPLED" if number else "NONE")
        level.set_pixel_data(pixels.copy(), "RGB", 8, generate_instance_uid=False)
        level.NumberOfFrames, level.DimensionOrganizationType = 1, "TILED_FULL"
        level.TotalPixelMatrixRows, level.TotalPixelMatrixColumns = pixels.shape[:2]
        measures.PixelSpacing = [0.0005 * 2**number] * 2
        shared.PixelMeasuresSequence = [measures]
        level.SharedFunctionalGroupsSequence = [shared]
        level.save_as(folder / f"{stem}-{number}.dcm", enforce_file_format=True)


def write_vms(path, rgb):
    """Two halves side by side, a map and a photograph of the glass."""
    height, width = rgb.shape[:2]
    parts = {
        "ImageFile": (".jpg", rgb),
        "ImageFile(1,0)": ("(1,0).jpg", rgb),
        "MapFile": ("_m2.jpg", np.hstack([rgb, rgb])[::8, ::8]),
        "MacroImage": ("_glass.jpg", rgb[::2, ::2]),
    }
    lines = ["[Virtual Microscope Specimen]", "NoLayers=1", "NoJpegColumns=2", "NoJpegRows=1"]
    lines += [f"PhysicalWidth={1000 * width}", f"PhysicalHeight={500 * height}", "SourceLens=20"]
    for key, (ending, pixels) in parts.items():
        name = path.stem + ending
        options = {"quality": 95, "subsampling": 0, "restart_marker_rows": 1}
        Image.fromarray(pixels).save(path.with_name(name), **options)
        lines.append(f"{key}={name}")
    path.write_text("\n".join(lines))


def write_leica(path, rgb, origin):
    side = len(rgb)
    left, top, length = (500 * pixels for pixels in (*origin, side))
    description = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{2 * (left + length)}" sizeY="{2 * (top + length)}"><barcode>UDE=</barcode>
    <image><pixels sizeX="{side}" sizeY="{side}">
    <dimension sizeX="{side}" sizeY="{side}" r="0" ifd="0"/></pixels>
    <view sizeX="{length}" sizeY="{length}" offsetX="{left}" offsetY="{top}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    write_tiff(path, rgb, description=description)


def with_profile(rgb):
    """The pixels as a scanner would store them whose red and green are sRGB's green and red."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    struct.pack_into("4s", profile, red, b"gXYZ")
    struct.pack_into("4s", profile, green, b"rXYZ")
    return rgb[..., [1, 0, 2]], bytes(profile)
