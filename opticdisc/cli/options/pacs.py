"""The PACS options of `orchestrate` and `up`. Each has an environment variable."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from opticdisc.cli.options.stores import DATE_OPTION_SETTINGS


def _create_option(name: str, help_text: str, metavar: str, **options: Any) -> Any:
    variable = f"OPTICDISC_{name.replace('-', '_').upper()}"
    return typer.Option(f"--{name}", help=help_text, metavar=metavar, envvar=variable, **options)


Watch = Annotated[
    list[Path] | None,
    _create_option(
        "watch", "Take in what is in this folder and what arrives there. Repeatable.", "DIR"
    ),
]
NamePattern = Annotated[
    str | None,
    _create_option(
        "name-pattern", "Groups patient, eye and date in watched files' names.", "REGEX"
    ),
]
Manifest = Annotated[
    Path | None,
    _create_option("manifest", "Columns file, patient_id, eye and date, for watched files.", "CSV"),
]
DicomPort = Annotated[
    int | None,
    _create_option("dicom-port", "Answer C-ECHO and C-STORE here.", "N", min=1, max=65535),
]
DicomHost = Annotated[
    str,
    _create_option(
        "dicom-host", "Listen on this address; beyond loopback needs --allow.", "ADDRESS"
    ),
]
AeTitle = Annotated[str, _create_option("ae-title", "Our own AE title.", "TITLE")]
Allow = Annotated[
    list[str] | None,
    _create_option(
        "allow", "A caller, as PACS@10.0.0.5, PACS@10.0.0.0/24 or PACS. Repeatable.", "CALLER"
    ),
]
SendTo = Annotated[
    list[str] | None,
    _create_option(
        "send-to", "Send results to PACS@host:104 or tls://PACS@host:2762. Repeatable.", "NODE"
    ),
]
SendSince = Annotated[
    datetime | None,
    _create_option(
        "send-since",
        "Send the results of what arrived from this day on. "
        "Default: from 24 hours before a destination was first named.",
        **DATE_OPTION_SETTINGS,
    ),
]
CommitTo = Annotated[
    list[str] | None,
    _create_option(
        "commit-to", "A requester of storage commitment, as CAMERA@host:104. Repeatable.", "NODE"
    ),
]
PullFrom = Annotated[
    list[str] | None,
    _create_option(
        "pull-from", "Retrieve each new patient's earlier visits from here. Repeatable.", "NODE"
    ),
]
ReviewWaitHours = Annotated[
    float,
    _create_option(
        "review-wait-hours", "Report 'not assessed' if a review waits longer.", "H", min=0
    ),
]
TlsCertificate = Annotated[
    Path | None,
    _create_option("tls-certificate", "Our certificate; the DICOM port then needs TLS.", "PEM"),
]
TlsKey = Annotated[Path | None, _create_option("tls-key", "The certificate's private key.", "PEM")]
TlsAuthority = Annotated[
    Path | None,
    _create_option("tls-authority", "Trust only peers that this authority signed.", "PEM"),
]
