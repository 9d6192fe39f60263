"""`opticdisc pull`: retrieving photographs from a PACS."""

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options import pacs
from opticdisc.cli.options.stores import DATE_OPTION_SETTINGS
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.summary import print_output_paths, print_summary
from opticdisc.local.pull import Pull
from opticdisc.orchestrator.addresses import LOOPBACK
from opticdisc.orchestrator.pacs import query
from opticdisc.orchestrator.pacs.client import Client
from opticdisc.orchestrator.pacs.peers import (
    DEFAULT_AE_TITLE,
    Destination,
    TlsConfig,
    validate_ae_title,
)
from opticdisc.orchestrator.pacs.query import RequestRefusedError, StudyFilter
from opticdisc.orchestrator.pacs.retrieval import RESPONSE_TIMEOUT_S, RetrievalCounts
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings

_MAX_PATIENT_ID_LENGTH = 64


def pull(
    source: Annotated[
        str,
        typer.Option("--from", metavar="NODE", help="PACS@host:104 or tls://PACS@host:2762."),
    ],
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this Patient ID, as the PACS has it.")
    ] = None,
    since: Annotated[
        datetime | None, typer.Option(help="Only studies from this day on.", **DATE_OPTION_SETTINGS)
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(help="Only studies up to this day.", **DATE_OPTION_SETTINGS)
    ] = None,
    run_directory: Annotated[
        Path | None,
        typer.Option("--run", metavar="DIR", help="Measure into this folder, with no service."),
    ] = None,
    # No environment variable, since the service listens on OPTICDISC_DICOM_PORT.
    dicom_port: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65535, help="Use C-MOVE, and receive on this port."),
    ] = None,
    dicom_host: pacs.DicomHost = LOOPBACK,
    ae_title: pacs.AeTitle = DEFAULT_AE_TITLE,
    tls_certificate: pacs.TlsCertificate = None,
    tls_key: pacs.TlsKey = None,
    tls_authority: pacs.TlsAuthority = None,
) -> None:
    """Retrieve an archive, or a patient's earlier visits, from a PACS.

    Uses C-FIND with C-GET, or C-MOVE if the PACS has no C-GET. A second call retrieves only what is
    missing.

    Example: opticdisc pull --from PACS@10.0.0.5:104 --since 2024-01-01
    """
    if since and until and since > until:
        raise OpticDiscError(f"--since {since:%Y-%m-%d} is after --until {until:%Y-%m-%d}.")
    study_filter = StudyFilter(
        patient_id="" if patient is None else _validate_patient_id(patient.strip()),
        since=since.date() if since else None,
        until=until.date() if until else None,
    )
    settings, node = load_settings(), Destination.parse(source)
    tls = TlsConfig(certificate=tls_certificate, key=tls_key, authority=tls_authority)
    client = Client(node, validate_ae_title(ae_title), tls, RESPONSE_TIMEOUT_S)
    try:
        study_list = query.find_studies(client, study_filter)
    except RequestRefusedError as error:
        raise OpticDiscError(f"{node.ae_title} cannot be searched: {error}.") from None
    typer.echo(f"Studies that may hold photographs: {len(study_list.studies):,}.")
    address = (dicom_host, dicom_port) if dicom_port else None
    job = Pull(settings, client, tls, study_list.studies, address)
    if study_list.studies and run_directory:
        summary = job.retrieve_into_directory(run_directory)
        _print_counts(job.counts)
        print_summary(summary)
        print_output_paths(run_directory)
    elif study_list.studies:
        job.retrieve_into_service(partial(typer.echo, err=True))
        _print_counts(job.counts)
        typer.echo("`opticdisc status` shows the queues.")
    failures = [f"{count:,} because {cause}" for cause, count in job.counts.failures.items()]
    if failures:
        raise OpticDiscError(
            f"Studies that {node.ae_title} did not send in full: {'; '.join(failures)}. "
            "Run the command again to retry only those."
        )
    if not study_list.is_complete:
        raise OpticDiscError(
            f"{node.ae_title} limits its C-FIND matches to fewer than one day's studies, so some "
            "may be missing. Raise its limit, or use --patient."
        )


def _validate_patient_id(patient_id: str) -> str:
    # An empty id would match the whole archive.
    if not 0 < len(patient_id) <= _MAX_PATIENT_ID_LENGTH or "\\" in patient_id:
        raise OpticDiscError(
            f"--patient must have 1 to {_MAX_PATIENT_ID_LENGTH} characters, and no backslash."
        )
    return patient_id


def _print_counts(counts: RetrievalCounts) -> None:
    others = {
        "known already": counts.known,
        "skipped": counts.skipped,
        "unreadable": counts.unreadable,
    }
    suffix = "".join(f"; {count:,} {label}" for label, count in others.items() if count)
    typer.echo(f"Retrieved {format_count(counts.retrieved, 'photograph')}{suffix}.")
