"""The attributes that identify the person in a photograph."""

import re
from typing import NamedTuple, Self

# Faster than parsing the JSON. They cannot match inside a value, whose quotes are escaped.
_BIRTH_DATE = re.compile(r'"PatientBirthDate": "(\d{4})[.-]?(\d\d)[.-]?(\d\d)"')
_SEX = re.compile(r'"PatientSex": "([MFmf])')
# Devices write these where the birth date is required but unknown.
_PLACEHOLDER_BIRTH_DATES = ("00000000", "00010101", "18581117", "18991230", "19000101")


class Demographics(NamedTuple):
    """An empty attribute is unknown. `screening.identity` compares two of these."""

    name: str = ""
    # YYYYMMDD.
    birth_date: str = ""
    # M or F.
    sex: str = ""
    # Those that `merge-patients` declared to be one person.
    merged: tuple[Demographics, ...] = ()

    @classmethod
    def from_header(cls, name: str, dicom_json: str) -> Self:
        date_match, sex_match = _BIRTH_DATE.search(dicom_json), _SEX.search(dicom_json)
        birth_date = "".join(date_match.groups()) if date_match else ""
        return cls(
            name,
            "" if birth_date in _PLACEHOLDER_BIRTH_DATES else birth_date,
            sex_match[1].upper() if sex_match else "",
        )


UNKNOWN_DEMOGRAPHICS = Demographics()
