"""The coded concepts of our DICOM objects. The conformance statement lists them."""

from pydicom.sr.coding import Code

from opticdisc.orchestrator.screening import actions

# Our private coding scheme.
_SCHEME = "99OPTICDISC"

EYE = Code("81745001", "SCT", "Eye")
LATERALITIES = {"L": Code("7771000", "SCT", "Left"), "R": Code("24028007", "SCT", "Right")}
DISC = Code("81016008", "SCT", "Optic nerve head")
CUP = Code("CUP", _SCHEME, "Optic cup")
VERTICAL_CDR = Code("131257", "DCM", "Cup to disc ratio vertical")
CDR_LOW = Code("VCDR_LOW", _SCHEME, "Cup to disc ratio vertical, 90% interval, lower end")
CDR_HIGH = Code("VCDR_HIGH", _SCHEME, "Cup to disc ratio vertical, 90% interval, upper end")
NOT_ASSESSED = Code("NOT_ASSESSED", _SCHEME, "Not assessed")
ACTION = Code("ACTION", _SCHEME, "Action for the patient")
ACTIONS = {
    name: Code(name.upper(), _SCHEME, name.replace("_", " ").capitalize())
    for name in actions.ACTIONS
}
RATIO = Code("{ratio}", "UCUM", "ratio")
FUNDUS_PHOTOGRAPHY = Code("20067007", "SCT", "Ocular fundus photography")
REPLACED = Code("121360", "DCM", "Replaced report")
