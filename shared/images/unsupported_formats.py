"""Recognising unsupported file formats, so that the message can say what to do."""

import re

_CONVERT = "convert it to JPEG or PNG"
_UNPACK = "unpack it and give the folder"
_EXPORT = "export the photograph itself from the camera or the PACS"
RAW_REASON = "a camera RAW file is not read; develop it to JPEG or TIFF in the camera's software"
_UNKNOWN = "not an image: only JPEG, PNG, TIFF, BMP, WebP, JPEG 2000, PPM, GIF and DICOM are read"

# File signatures and their rejection reasons. The first match wins.
_REASONS = {
    rb"\s*%PDF-": f"a PDF document is not read; {_EXPORT}",
    rb"%!PS|\xc5\xd0\xd3\xc6": f"a PostScript document is not read; {_EXPORT}",
    rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|word/|xl/|ppt/|mimetype)"
    rb"|\xd0\xcf\x11\xe0|\{\\rtf": f"an Office document or the like is not read; {_EXPORT}",
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": f"a zip archive is not read; {_UNPACK}",
    rb"7z\xbc\xaf": f"a 7z archive is not read; {_UNPACK}",
    rb"Rar!\x1a": f"a RAR archive is not read; {_UNPACK}",
    rb".{257}ustar": f"a tar archive is not read; {_UNPACK}",
    rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        f"a compressed archive (gzip or the like) is not read; {_UNPACK}"
    ),
    # Canon, Olympus, Panasonic, Fujifilm, Sigma and Minolta. Other makers write a kind of TIFF.
    rb"II\*\0.{4}CR\x02|.{4}ftypcrx |II.{4}HEAPCCDR|IIR[OS]\x08|MMOR\0|IIU\0|FUJIFILMCCD|FOVb"
    rb"|\0MRM": RAW_REASON,
    rb".{4}ftyp(.{4}){0,6}avi[fs]": f"an AVIF picture is not read; {_CONVERT}",
    rb".{4}ftyp(he[iv][cxms]|m[is]f1)": f"a HEIC picture is not read; {_CONVERT}",
    rb"\xff\x0a|\0\0\0\x0cJXL ": f"a JPEG XL picture is not read; {_CONVERT}",
    rb"II\xbc\x01": f"a JPEG XR picture is not read; {_CONVERT}",
    rb"8BPS\0": f"a Photoshop document is not read; {_CONVERT}",
    rb".{4}ftyp|.{4}(moov|mdat|wide)\0|RIFF.{4}AVI |\x1a\x45\xdf\xa3|\0\0\x01[\xb3\xba]"
    rb"|\x30\x26\xb2\x75": "a video is not read; save its sharpest frame as JPEG or PNG",
    rb"CMDb|FOCT": f"an OCT device's own file is not read; {_EXPORT}",
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html)": (
        "not an image: it is a web page; download the photograph itself"
    ),
    rb"\s*(<\?xml.*)?<svg": f"an SVG drawing is not read; {_EXPORT}",
}


def get_rejection_reason(prefix: bytes) -> str:
    """Return the message for a file that starts with `prefix`."""
    matches = (text for pattern, text in _REASONS.items() if re.match(pattern, prefix, re.DOTALL))
    return next(matches, _UNKNOWN)
