import signal
import subprocess
import sys

import psutil

from opticdisc.shared.store.database import open_store
from tests.helpers.servers import wait_until

SUSPENDED_IN_A_TRANSACTION = """
import os, signal, sys
from opticdisc.shared.store.database import open_store
from opticdisc.shared.suspension import install_suspend_handler
signal.signal(signal.SIGTSTP, signal.SIG_DFL)
install_suspend_handler()
with open_store(sys.argv[1]).write():
    os.kill(os.getpid(), signal.SIGTSTP)
"""


def test_ctrl_z_suspends_only_after_the_transaction(sqlite_url):
    with subprocess.Popen(
        [sys.executable, "-c", SUSPENDED_IN_A_TRANSACTION, sqlite_url]
    ) as process:
        try:
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            with open_store(sqlite_url) as store, store.write(sqlite_timeout_s=0):
                pass
        finally:
            process.send_signal(signal.SIGCONT)

    assert process.returncode == 0
