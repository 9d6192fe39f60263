import cv2
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.sr import codes
from skimage import data

from opticdisc.shared.errors import NotAPhotographError
from opticdisc.shared.images import dicom_subject
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.header_reader import read_header
from tests.helpers import photographs
from tests.helpers.dicom_files import make_dataset, to_bytes

FUNDUS = photographs.make_photograph(0, 240)
FACE = np.ascontiguousarray(data.astronaut()[70:170, 175:275])


def make_sequence(value=None, meaning=None):
    item = Dataset()
    item.CodeValue, item.CodeMeaning = value, meaning
    return [item]


def make_device(code):
    return {"AcquisitionDeviceTypeCodeSequence": make_sequence(code.value, code.meaning)}


def make_region(code):
    return {"AnatomicRegionSequence": make_sequence(code.value, code.meaning)}


def make_screenshot():
    screen = np.full((450, 600, 3), 235, np.uint8)
    screen[100:340, 200:440] = FUNDUS
    return screen


def make_hazy_fundus():
    field_mask = cv2.circle(np.zeros((240, 240), np.uint8), (120, 120), 110, 1, -1)
    return (FUNDUS * 0.2 + (130, 150, 160)).astype(np.uint8) * field_mask[:, :, None]


SLIT_LAMP = make_device(codes.cid4202.SlitLampBiomicroscope)
CORNEA = make_region(codes.cid4209.Cornea)
INCONCLUSIVE_HEADERS = [
    (SLIT_LAMP, "slit lamp"),
    (SLIT_LAMP | make_region(codes.cid4209.Eye), "slit lamp"),
    ({"AcquisitionDeviceTypeCodeSequence": make_sequence("A-2B201", "Spaltlampe")}, "slit lamp"),
    (make_device(codes.cid4202.ExternalCamera), "external camera"),
    (CORNEA | make_device(codes.cid4202.FundusCamera), "cornea"),
    ({"AnatomicRegionSequence": make_sequence("T-AA810")}, "eyelid"),
    ({"AnatomicRegionSequence": make_sequence(meaning="conjunctiva")}, "conjunctiva"),
    ({"PrimaryAnatomicStructureSequence": make_sequence("41296002")}, "iris"),
    ({"BodyPartExamined": "SKIN", "SOPClassUID": uid.VLPhotographicImageStorage}, "skin"),
    ({"BodyPartExamined": "CHEST", "Modality": "XC"}, "chest"),
    ({"BodyPartExamined": "FACE"}, "face"),
    ({"Modality": "DMS"}, "dermoscope"),
]


@pytest.mark.parametrize("read", [read_header, read_photograph])
@pytest.mark.parametrize(("attributes", "reason"), INCONCLUSIVE_HEADERS)
def test_another_subject_is_skipped_with_the_reason(read, attributes, reason):
    with pytest.raises(NotAPhotographError, match=f"not a photograph of the fundus.*{reason}"):
        read(to_bytes(make_dataset(rgb=FACE, **attributes)))


@pytest.mark.parametrize("attributes", [SLIT_LAMP, SLIT_LAMP | CORNEA])
def test_a_skipped_image_keeps_its_patient(attributes):
    with pytest.raises(NotAPhotographError) as rejection:
        read_header(to_bytes(make_dataset(rgb=FACE, **attributes)))

    assert rejection.value.header.patient_id == "P0000"


@pytest.mark.parametrize(
    "attributes",
    [
        SLIT_LAMP | CORNEA,
        make_device(codes.cid4202.ExternalCamera) | {"BodyPartExamined": "EYELID"},
        make_region(codes.cid4029.SkinOfCheek),
    ],
)
def test_a_conclusive_header_is_skipped_whatever_the_colours(attributes):
    with pytest.raises(NotAPhotographError, match="its header states"):
        read_header(to_bytes(make_dataset(rgb=FUNDUS, **attributes)))


@pytest.mark.parametrize("attributes", [attributes for attributes, _ in INCONCLUSIVE_HEADERS])
def test_a_fundus_with_one_wrong_attribute_is_read(attributes):
    file = to_bytes(make_dataset(rgb=FUNDUS, **attributes))

    assert read_header(file).patient_id == "P0000"
    assert np.array_equal(read_photograph(file).rgb, FUNDUS)


@pytest.mark.parametrize(
    "rgb",
    [FUNDUS // 10, FUNDUS * 0, FUNDUS[70:150, 20:100], make_screenshot(), make_hazy_fundus()],
    ids=["dark", "blank", "crop", "screenshot", "hazy"],
)
def test_an_unusual_fundus_with_one_wrong_attribute_is_read(rgb):
    assert read_header(to_bytes(make_dataset(rgb=rgb.copy(), **SLIT_LAMP))).patient_id == "P0000"


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        *({"BodyPartExamined": term} for term in ("EYE", "HEAD", "CHEST", "AUGE", "UNKNOWN")),
        make_region(codes.cid4209.BothEyes),
        SLIT_LAMP | make_region(codes.cid4209.OpticNerveHead),
        SLIT_LAMP | CORNEA | {"BodyPartExamined": "RETINA"},
        SLIT_LAMP | CORNEA | {"SeriesDescription": "Fundus 90D"},
        SLIT_LAMP | CORNEA | {"LensesCodeSequence": make_sequence("410687009")},
        SLIT_LAMP | CORNEA | {"RelativeImagePositionCodeSequence": make_sequence("111901")},
        {"AnatomicRegionSequence": make_sequence("28726007", "Retina")},
    ],
)
def test_a_header_that_allows_the_fundus_is_never_skipped(attributes):
    assert read_header(to_bytes(make_dataset(rgb=FACE, **attributes))).patient_id == "P0000"


def test_every_keyword_is_in_the_standard_context_groups():
    assert set(codes.cid4202.dir()) > dicom_subject._OTHER_DEVICES
    assert set(codes.cid4209.dir()) > dicom_subject._FUNDUS_REGIONS
    assert {*codes.cid4209.dir(), *codes.cid4031.dir()} > dicom_subject._ENCLOSING_REGIONS
