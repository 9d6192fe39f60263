"""Ctrl-C while the command line starts."""

import signal
import subprocess
import sys

import pytest

_INTERRUPT_AT_IMPORT = """
import signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)
sys.addaudithook(
    lambda event, args: event == "import" and args[0] == module and signal.raise_signal(2)
)
from opticdisc.cli import main

main()
"""


@pytest.mark.parametrize("module", ["typer", "sqlalchemy"])
def test_interrupt_during_an_import_prints_nothing(module):
    command = [sys.executable, "-c", _INTERRUPT_AT_IMPORT, module, "status"]

    process = subprocess.run(command, capture_output=True, text=True)

    assert (process.returncode, process.stderr) == (-signal.SIGINT, "")
