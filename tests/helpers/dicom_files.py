"""DICOM photographs made from the CC0 retina. All names and identifiers are fictitious."""

import io

import cv2
import imagecodecs
import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from tests.helpers import photographs


def make_uid(*parts):
    return uid.generate_uid(entropy_srcs=[str(part) for part in parts])


def make_dataset(seed=0, rgb=None, **attributes):
    """Return an uncompressed Ophthalmic Photograph. An attribute set to None is omitted."""
    rgb = photographs.make_photograph(seed) if rgb is None else rgb
    instance = Dataset()
    instance.file_meta = FileMetaDataset()
    instance.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    bits_stored = 8 * rgb.itemsize
    instance.set_pixel_data(rgb, "RGB" if rgb.ndim == 3 else "MONOCHROME2", bits_stored)
    defaults = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.OphthalmicPhotography8BitImageStorage,
        "SOPInstanceUID": make_uid("image", seed),
        "SeriesInstanceUID": make_uid("series", seed),
        "StudyInstanceUID": make_uid("study", seed),
        "StudyDate": "20240301",
        "StudyTime": "093000",
        "StudyID": "1",
        "AccessionNumber": f"A{seed}",
        "Modality": "OP",
        "PatientID": f"P{seed:04}",
        "PatientName": f"Invented^Patient{seed}",
        "PatientBirthDate": "19500101",
        "PatientSex": "F",
        "ImageLaterality": "L",
        "PixelSpacing": [0.02, 0.02],
    }
    instance.update(
        {name: value for name, value in (defaults | attributes).items() if value is not None}
    )
    return instance


def encapsulate_frame(instance, frame, transfer_syntax, photometric, fragments=1):
    instance.PixelData = encapsulate([frame], fragments_per_frame=fragments, has_bot=False)
    instance["PixelData"].is_undefined_length = True
    instance["PixelData"].VR = "OB"
    instance.file_meta.TransferSyntaxUID, instance.PhotometricInterpretation = (
        transfer_syntax,
        photometric,
    )
    return instance


def compress_jpeg(instance, photometric="YBR_FULL_422", fragments=1, **options):
    frame = io.BytesIO()
    Image.fromarray(instance.pixel_array).save(frame, "JPEG", **{"quality": 92} | options)
    return encapsulate_frame(
        instance, frame.getvalue(), uid.JPEGBaseline8Bit, photometric, fragments
    )


def compress_jpeg_2000(instance):
    bgr = np.ascontiguousarray(instance.pixel_array[:, :, ::-1])
    file = cv2.imencode(".jp2", bgr, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1].tobytes()
    return encapsulate_frame(
        instance, file[file.index(b"\xff\x4f\xff\x51") :], uid.JPEG2000Lossless, "RGB"
    )


def compress_jpeg_ls(instance):
    frame = bytes(imagecodecs.jpegls_encode(instance.pixel_array))
    return encapsulate_frame(instance, frame, uid.JPEGLSLossless, "RGB")


def compress_dataset(instance, transfer_syntax):
    instance.compress(transfer_syntax, generate_instance_uid=False)
    return instance


def to_bytes(instance):
    file = io.BytesIO()
    instance.save_as(file, enforce_file_format=True)
    return file.getvalue()


def make_jpeg_dicom(seed=0, **attributes):
    """Return the bytes of a baseline JPEG instance, the most common camera export."""
    return to_bytes(compress_jpeg(make_dataset(seed, **attributes)))
