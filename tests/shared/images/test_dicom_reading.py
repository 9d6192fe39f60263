import io
import subprocess
import zlib
from datetime import date

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.pixels import convert_color_space

from opticdisc.shared.domain.records import ImageWarning
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.images import formats
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.header_reader import read_header
from tests.helpers import photographs
from tests.helpers.dicom_files import (
    compress_dataset,
    compress_jpeg,
    compress_jpeg_2000,
    compress_jpeg_ls,
    encapsulate_frame,
    make_dataset,
    make_jpeg_dicom,
    to_bytes,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

RGB = photographs.make_photograph(0, 240)[20:220]
NOISE = np.random.default_rng(0).integers(-100, 100, RGB.shape)
RGB_16_BIT = np.clip(RGB.astype(int) * 257 + NOISE, 0, 2**16 - 1).astype(np.uint16)


def make_small_dataset(**attributes):
    return make_dataset(**{"rgb": RGB} | attributes)


def make_in_syntax(syntax):
    instance = make_small_dataset()
    instance.file_meta.TransferSyntaxUID = syntax
    return instance


def make_code_sequence(meaning):
    item = Dataset()
    item.CodeMeaning = meaning
    return [item]


def compute_mean_error(data):
    return np.abs(read_photograph(data).rgb.astype(int) - RGB).mean()


LOSSLESS = {
    "explicit": make_small_dataset,
    "implicit": lambda: make_in_syntax(uid.ImplicitVRLittleEndian),
    "deflated": lambda: make_in_syntax(uid.DeflatedExplicitVRLittleEndian),
    "planar": lambda: make_small_dataset(
        PlanarConfiguration=1, PixelData=RGB.transpose(2, 0, 1).tobytes()
    ),
    "RLE": lambda: compress_dataset(make_small_dataset(), uid.RLELossless),
    "16 bits, RLE": lambda: compress_dataset(make_small_dataset(rgb=RGB_16_BIT), uid.RLELossless),
    "JPEG-LS": lambda: compress_jpeg_ls(make_small_dataset()),
    "16 bits, JPEG-LS": lambda: compress_jpeg_ls(make_small_dataset(rgb=RGB_16_BIT)),
    "JPEG 2000": lambda: compress_jpeg_2000(make_small_dataset()),
    "16 bits": lambda: make_small_dataset(rgb=RGB_16_BIT),
    "16 bits, JPEG 2000": lambda: compress_jpeg_2000(make_small_dataset(rgb=RGB_16_BIT)),
    "12 bits": lambda: make_small_dataset(rgb=RGB_16_BIT >> 4, BitsStored=12, HighBit=11),
    "two frames": lambda: make_small_dataset(
        NumberOfFrames=2, PixelData=RGB.tobytes() + RGB[::-1].tobytes()
    ),
}


@pytest.mark.parametrize("encoding", LOSSLESS)
def test_a_lossless_syntax_gives_identical_pixels(encoding):
    assert compute_mean_error(to_bytes(LOSSLESS[encoding]())) == 0


@pytest.mark.parametrize(
    ("command", "tolerance"),
    [
        (["dcmcjpeg", "+e1"], 0),
        (["dcmcjpeg", "+el"], 0),
        (["dcmcjpeg", "+eb", "+cr"], 2),
        (["dcmcjpeg", "+eb", "+cy"], 2),
        (["dcmcjpeg", "+ee", "+be"], 2),
        (["dcmcjpls", "+in"], 0),
        (["dcmcjpls", "+il"], 0),
        (["dcmcjpls", "+is"], 0),
        (["dcmcjpls", "+en", "+md", "2"], 2),
        (["dcmconv", "+tb"], 0),
        (["dcmconv", "+ti", "--write-dataset"], 0),
        (["dcmconv", "+te", "--write-dataset"], 0),
    ],
    ids=str,
)
def test_dcmtk_output_decodes_to_the_original_colours(program, tmp_path, command, tolerance):
    (tmp_path / "in").write_bytes(to_bytes(make_small_dataset()))
    subprocess.run([program(command[0]), *command[1:], "in", "out"], cwd=tmp_path, check=True)

    assert compute_mean_error((tmp_path / "out").read_bytes()) <= tolerance


def test_uncompressed_ybr_is_converted():
    ybr = convert_color_space(RGB, "RGB", "YBR_FULL")

    assert (
        compute_mean_error(
            to_bytes(make_small_dataset(rgb=ybr, PhotometricInterpretation="YBR_FULL"))
        )
        < 1
    )


def test_a_palette_is_applied():
    image = Image.fromarray(RGB).quantize()
    instance = make_small_dataset(rgb=np.asarray(image), PhotometricInterpretation="PALETTE COLOR")
    levels = np.reshape(image.getpalette(), (-1, 3)).astype("<u2") * 257
    for colour, table in zip(("Red", "Green", "Blue"), levels.T, strict=True):
        instance.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [len(table), 0, 16])
        instance.add_new(f"{colour}PaletteColorLookupTableData", "OW", table.tobytes())

    photograph = read_photograph(to_bytes(instance))

    assert np.array_equal(photograph.rgb, image.convert("RGB"))
    assert photograph.warnings == {ImageWarning.FEW_COLOURS}


@pytest.mark.parametrize("subsampling", [0, 1])
def test_a_jfif_marker_overrides_the_dicom_header(subsampling):
    assert (
        compute_mean_error(
            to_bytes(compress_jpeg(make_small_dataset(), "RGB", subsampling=subsampling))
        )
        < 2
    )


def test_the_dicom_header_applies_to_a_jpeg_without_markers():
    file = io.BytesIO()
    Image.frombytes("YCbCr", (240, 200), RGB.tobytes()).save(
        file, "JPEG", quality=95, subsampling=0
    )
    without_jfif = file.getvalue()[:2] + file.getvalue()[20:]

    assert (
        compute_mean_error(
            to_bytes(
                encapsulate_frame(make_small_dataset(), without_jfif, uid.JPEGBaseline8Bit, "RGB")
            )
        )
        < 2
    )


def test_a_jpeg_in_several_fragments_is_joined():
    assert compute_mean_error(to_bytes(compress_jpeg(make_small_dataset(), fragments=4))) < 2


@pytest.mark.parametrize(
    "factory",
    [lambda: compress_jpeg(make_small_dataset()), LOSSLESS["JPEG-LS"], LOSSLESS["JPEG 2000"]],
)
def test_a_frame_of_another_size_than_its_header_is_rejected(factory):
    instance = factory()
    instance.Rows = 100

    with pytest.raises(UnreadableError, match="differ in size"):
        read_photograph(to_bytes(instance))


def test_the_header_gives_patient_study_date_eye_and_spacing():
    instance = make_small_dataset(
        PatientName="Żółć^Ewa=試験^花子", PixelSpacing=[0.021, 0.02], AcquisitionDate="20240229"
    )

    header = read_header(to_bytes(instance))

    assert (header.patient_id, header.patient_name) == ("P0000", "Żółć^Ewa=試験^花子")
    assert (header.study_uid, header.sop_instance_uid) == (
        instance.StudyInstanceUID,
        instance.SOPInstanceUID,
    )
    assert (header.acquisition_date, header.eye) == (date(2024, 2, 29), "L")
    assert (header.spacing_x_mm, header.spacing_y_mm) == (0.02, 0.021)


@pytest.mark.parametrize(
    ("image_laterality", "series_laterality", "eye"),
    [
        ("R", None, "R"),
        (None, "R", "R"),
        ("", "L", "L"),
        (None, None, ""),
        ("L", "R", ""),
        ("B", "L", ""),
    ],
)
def test_laterality_is_empty_unless_the_tags_agree(image_laterality, series_laterality, eye):
    assert (
        read_header(
            to_bytes(
                make_small_dataset(ImageLaterality=image_laterality, Laterality=series_laterality)
            )
        ).eye
        == eye
    )


@pytest.mark.parametrize(
    "spacing_mm", [None, [1, 1], [0.2646, 0.2646], [0, 0], [0.02], [0.002, 0.002]]
)
def test_an_implausible_spacing_gives_no_millimetres(spacing_mm):
    assert read_header(to_bytes(make_small_dataset(PixelSpacing=spacing_mm))).spacing_x_mm is None


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"SOPClassUID": uid.OphthalmicTomographyImageStorage}, "Ophthalmic Tomography"),
        ({"SOPClassUID": uid.EncapsulatedPDFStorage}, "PDF"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "US"}, "modality is US"),
        ({"rgb": RGB[:, :, 1].copy()}, "not a colour photograph"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "REDFREE"]}, "red-free"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "INFRARED"]}, "infrared"),
        ({"SeriesDescription": "FAF"}, "autofluorescence"),
        ({"ContrastBolusAgentSequence": make_code_sequence("Fluorescein")}, "angiogram"),
        (
            {"LightPathFilterTypeStackCodeSequence": make_code_sequence("Green optical filter")},
            "red-free",
        ),
    ],
)
def test_other_objects_are_skipped_with_the_reason_and_their_patient(attributes, reason):
    with pytest.raises(NotAPhotographError, match=reason) as rejection:
        read_header(to_bytes(make_small_dataset(**attributes)))

    assert rejection.value.header.patient_id == "P0000"


@pytest.mark.parametrize(
    "data", [to_bytes(make_small_dataset()), make_jpeg_dicom(rgb=RGB)], ids=["plain", "JPEG"]
)
@pytest.mark.parametrize("fraction", [0.002, 0.02, 0.5, 0.6])
@pytest.mark.parametrize("is_full_length", [False, True])
def test_a_truncated_file_is_rejected_by_read_header(data, fraction, is_full_length):
    prefix = data[: max(140, int(len(data) * fraction))]

    with pytest.raises(UnreadableError, match="truncated"):
        read_header(prefix.ljust(len(data), b"\0") if is_full_length else prefix)


WIDE_CLASS = uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage


@pytest.mark.parametrize(
    ("attributes", "warning"),
    [
        ({"ImageLaterality": "B"}, ImageWarning.BOTH_EYES),
        ({"ImageLaterality": None, "Laterality": "B"}, ImageWarning.BOTH_EYES),
        ({"Laterality": "B"}, None),
        ({"SOPClassUID": WIDE_CLASS}, ImageWarning.WIDE_FIELD),
        ({"Manufacturer": "OPTOS"}, ImageWarning.WIDE_FIELD),
        ({"HorizontalFieldOfView": 133.0}, ImageWarning.WIDE_FIELD),
        ({"HorizontalFieldOfView": 45.0}, None),
        (
            {
                "AcquisitionDeviceTypeCodeSequence": make_code_sequence(
                    "Scanning Laser Ophthalmoscope"
                )
            },
            ImageWarning.WIDE_FIELD,
        ),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "", "COLOR"], "SeriesDescription": "FA"}, None),
        ({"NumberOfFrames": 2, "PixelData": RGB.tobytes() * 2}, None),
        (
            {"NumberOfFrames": 2, "PixelData": RGB.tobytes() + RGB[::-1].tobytes()},
            ImageWarning.MULTIPLE_IMAGES,
        ),
    ],
)
def test_header_attributes_give_image_warnings(attributes, warning):
    assert read_photograph(to_bytes(make_small_dataset(**attributes))).warnings == {warning} - {
        None
    }


@pytest.mark.parametrize("rgb", [RGB, RGB[60:140, 20:100]], ids=["whole", "no black"])
@pytest.mark.parametrize("has_own_transform", [False, True])
def test_jpeg_2000_labelled_ybr_is_converted_once(rgb, has_own_transform):
    stored = rgb if has_own_transform else convert_color_space(rgb, "RGB", "YBR_FULL")
    frame = io.BytesIO()
    Image.fromarray(stored).save(frame, "JPEG2000", no_jp2=True, mct=int(has_own_transform))
    instance = encapsulate_frame(
        make_small_dataset(rgb=rgb.copy()), frame.getvalue(), uid.JPEG2000Lossless, "YBR_FULL"
    )

    assert np.abs(read_photograph(to_bytes(instance)).rgb.astype(int) - rgb).mean() < 1


@pytest.mark.parametrize(
    ("factory", "mislabel"),
    [
        (make_small_dataset, {"PhotometricInterpretation": "YBR_FULL"}),
        (make_small_dataset, {"SamplesPerPixel": 1}),
        (LOSSLESS["RLE"], {"SamplesPerPixel": 1}),
        (
            lambda: compress_jpeg(make_small_dataset()),
            {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"},
        ),
    ],
)
def test_a_mislabelled_image_is_read_where_its_colours_are_certain(factory, mislabel):
    instance = factory()
    instance.update(mislabel)

    assert compute_mean_error(to_bytes(instance)) < 2


def test_colour_samples_under_a_monochrome_header_are_reported_as_a_contradiction():
    instance = make_small_dataset(SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2")

    with pytest.raises(UnreadableError, match="SamplesPerPixel is 1"):
        read_header(to_bytes(instance))


def encode_padded(syntax, zero_count):
    data = to_bytes(make_in_syntax(syntax))
    if syntax != uid.DeflatedExplicitVRLittleEndian:
        return data + bytes(zero_count)
    start = 144 + int.from_bytes(data[140:144], "little")
    inflated = zlib.decompress(data[start:], -zlib.MAX_WBITS)
    return data[:start] + zlib.compress(inflated + bytes(zero_count), wbits=-zlib.MAX_WBITS)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_zero_padding_is_not_parsed(syntax):
    # Parsing it would use up the reads that a header is allowed.
    assert compute_mean_error(encode_padded(syntax, 10_000_000)) == 0


def test_a_file_that_inflates_past_the_limit_is_too_large(monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 2**20)

    with pytest.raises(UnreadableError, match=r"too large.* 1 MB"):
        read_header(encode_padded(uid.DeflatedExplicitVRLittleEndian, 2**21))


def test_a_corrupt_jpeg_frame_is_rejected():
    data = to_bytes(compress_jpeg(make_small_dataset()))

    with pytest.raises(UnreadableError, match="damaged; copy it again"):
        read_photograph(data[:-4000] + bytes(1000) + data[-3000:])
