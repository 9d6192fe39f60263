"""Certificates made by the `openssl` command: valid ones, and ones with a single defect."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.helpers.servers import find_program


class Credentials(NamedTuple):
    key: Path
    certificate: Path
    # The authority that a peer is configured to trust.
    authority: Path


def create_credentials(directory, defect=None):
    """Return credentials for 127.0.0.1.

    `defect` is None, "no key usage", "expired", "unknown authority" or "wrong host".
    """

    def run_openssl(arguments):
        command = [find_program("openssl"), *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    directory.mkdir(exist_ok=True)
    request = "req -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    key_usage = "" if defect == "no key usage" else "-addext keyUsage=critical,keyCertSign"
    for name in ("ca", "other"):
        run_openssl(
            f"{request} -x509 -subj /CN={name} {key_usage} -keyout {name}.key -out {name}.pem"
        )
    host = "DNS:other.test" if defect == "wrong host" else "IP:127.0.0.1"
    (directory / "extensions").write_text(f"subjectAltName={host}\nauthorityKeyIdentifier=keyid\n")
    run_openssl(f"{request} -subj /CN=peer -keyout peer.key -out peer.csr")
    run_openssl(
        "x509 -req -in peer.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions "
        f"-days {-1 if defect == 'expired' else 1} -out peer.pem"
    )
    authority = "other.pem" if defect == "unknown authority" else "ca.pem"
    return Credentials(directory / "peer.key", directory / "peer.pem", directory / authority)
