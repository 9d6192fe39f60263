"""Generates directories of distinct photographs in one format."""

import io
import itertools
import re
import struct
import zlib
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import pydicom

from opticdisc.shared.broker.steps import MAX_BATCH_SIZE
from tests.helpers import dicom_files, photographs

_SUFFIXES = {"jpeg": ".jpg", "png": ".png", "dicom": ".dcm"}
# Further files repeat these images, each with a unique identity. With fewer images, every crop
# would stay in a process's cache and the timings would be too low.
_GENERATED_IMAGE_COUNT, _MAX_REAL_IMAGE_COUNT = 2 * MAX_BATCH_SIZE + 1, 100
# An upscaled image without sensor noise would compress and decode too well.
_NOISE_LEVELS = 2.0


class InputSource:
    """`jpeg:2048x1536`, `png:...` or `dicom:...` for the sample retina; else a directory."""

    def __init__(self, text):
        self.size_match = re.fullmatch(rf"({'|'.join(_SUFFIXES)}):(\d+)x(\d+)", text)
        if self.size_match:
            self.name, self.suffix = text, _SUFFIXES[self.size_match[1]]
            return
        directory = Path(text)
        self.name = directory.resolve().name
        image_directory = directory / "images" if (directory / "images").is_dir() else directory
        image_paths = (
            path for path in image_directory.glob("*") if path.suffix.lower() in _SUFFIXES.values()
        )
        paths = sorted(image_paths)
        if not paths:
            raise ValueError(f"{text} is neither FORMAT:WxH nor a directory of images")
        self.suffix = paths[0].suffix.lower()
        self.paths = [path for path in paths if path.suffix.lower() == self.suffix]

    @property
    def is_dicom(self):
        return self.suffix == ".dcm"

    @cached_property
    def encoded_images(self):
        """The bytes of each distinct image."""
        if not self.size_match:
            return [path.read_bytes() for path in self.paths[:_MAX_REAL_IMAGE_COUNT]]
        file_format, width_px, height_px = (
            self.size_match[1],
            int(self.size_match[2]),
            int(self.size_match[3]),
        )
        return [
            _generate_image(file_format, width_px, height_px, seed)
            for seed in range(_GENERATED_IMAGE_COUNT)
        ]

    @property
    def mean_size_bytes(self):
        return sum(map(len, self.encoded_images)) / len(self.encoded_images)

    def build_file(self, index):
        """Return the bytes of a file that no store treats as a duplicate of another `index`."""
        data, tag = self.encoded_images[index % len(self.encoded_images)], b"%08d" % index
        if self.suffix == ".jpg":
            return data[:2] + b"\xff\xfe" + struct.pack(">H", 2 + len(tag)) + tag + data[2:]
        if self.suffix == ".png":
            chunk = b"tEXtComment\0" + tag
            length, checksum = (
                struct.pack(">I", len(chunk) - 4),
                struct.pack(">I", zlib.crc32(chunk)),
            )
            return data[:-12] + length + chunk + checksum + data[-12:]
        dataset = pydicom.dcmread(io.BytesIO(data))
        dataset.SOPInstanceUID = dicom_files.make_uid("benchmark", index)
        return dicom_files.to_bytes(dataset)

    def write_files(self, directory, count):
        directory.mkdir(parents=True)
        paths = [directory / f"{index:06}{self.suffix}" for index in range(count)]
        for index, path in enumerate(paths):
            path.write_bytes(self.build_file(index))
        return paths

    def decode_files(self, count):
        """The baseline: decode `count` files at full size, with the simplest library call."""
        for data in itertools.islice(itertools.cycle(self.encoded_images), count):
            if self.is_dicom:
                dataset = pydicom.dcmread(io.BytesIO(data))
                if dataset.file_meta.TransferSyntaxUID != pydicom.uid.JPEGBaseline8Bit:
                    pydicom.pixels.pixel_array(dataset)
                    continue
                # pydicom's own JPEG decoding is several times slower.
                data = pydicom.encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
            cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


def _generate_image(file_format, width_px, height_px, seed):
    side_px = min(width_px, height_px)
    field = photographs.make_photograph(seed, side_px)
    noise = np.random.default_rng(seed).standard_normal(field.shape, np.float32) * _NOISE_LEVELS
    noise *= field[..., :1] > 0
    rgb = np.zeros((height_px, width_px, 3), np.uint8)
    top, left = (height_px - side_px) // 2, (width_px - side_px) // 2
    rgb[top : top + side_px, left : left + side_px] = cv2.add(field, noise, dtype=cv2.CV_8U)
    if file_format == "dicom":
        return dicom_files.make_jpeg_dicom(seed, rgb=rgb)
    return cv2.imencode(_SUFFIXES[file_format], rgb[..., ::-1])[1].tobytes()
