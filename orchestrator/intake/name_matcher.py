"""Regular expression search with a timeout.

`re` holds the GIL while it backtracks, which blocks every thread and signal handler. The search
therefore runs in a child process, which exits when it times out or its input is closed.
"""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache

_TIMEOUT_S = 1.0
# The watchdog thread of `faulthandler` does not need the GIL.
_CHILD_PROGRAM = f"""
import faulthandler, json, re, sys
for line in sys.stdin:
    faulthandler.dump_traceback_later({_TIMEOUT_S}, exit=True)
    match = re.search(*json.loads(line))
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(match.groupdict("") if match else {{}}), flush=True)
"""
_lock = threading.Lock()


@lru_cache(maxsize=1024)
def search_name(pattern: str, name: str) -> dict[str, str] | None:
    """Return the named groups; none without a match; and None after a timeout."""
    with _lock:
        # A suspended or killed child looks like a timeout, so that is confirmed once.
        for _ in range(2):
            child = _get_child()
            assert child.stdin
            assert child.stdout
            response = ""
            try:
                with suppress(BrokenPipeError):
                    print(json.dumps([pattern, name]), file=child.stdin, flush=True)
                    response = child.stdout.readline()
            finally:
                if not response:
                    _stop_child()
            if response:
                groups: dict[str, str] = json.loads(response)
                return groups
    return None


@cache
def _get_child() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CHILD_PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


@atexit.register
def _stop_child() -> None:
    if _get_child.cache_info().currsize:
        with suppress(BrokenPipeError), _get_child() as child:
            _get_child.cache_clear()
            child.kill()
