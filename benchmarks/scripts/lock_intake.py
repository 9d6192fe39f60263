"""Acquires the intake lock as `submit` does, then idles until standard input is closed."""

import sys
from contextlib import suppress

from opticdisc.shared.store import patients
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store

if __name__ == "__main__":
    with suppress(*TRANSIENT_DATABASE_ERRORS), Store(sys.argv[1]).write() as connection:
        patients.lock_patient_assignment(connection)
        print("locked", flush=True)
        sys.stdin.read()
