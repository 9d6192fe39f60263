"""Debian's Firefox, driven through its own Marionette protocol, so that no driver is needed."""

import json
import socket
from contextlib import suppress
from itertools import count

from tests.helpers.servers import LOOPBACK, Server, find_program, wait_until

_PREFERENCES = {
    # Firefox would otherwise contact Mozilla's servers.
    "network.dns.disabled": True,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
    "browser.newtabpage.enabled": False,
    "browser.startup.page": 0,
}


class ScriptError(Exception):
    pass


class Firefox(Server):
    def __init__(self):
        self.program = find_program("firefox-esr")
        super().__init__(LOOPBACK)
        preferences = _PREFERENCES | {"marionette.port": self.port}
        lines = (
            f"user_pref({json.dumps(key)}, {json.dumps(value)});\n"
            for key, value in preferences.items()
        )
        (self.directory / "user.js").write_text("".join(lines))
        self._message_ids = count()

    def build_command(self):
        options = ["--headless", "--marionette", "--no-remote", "--profile", self.directory]
        return ["env", f"HOME={self.directory}", self.program, *options]

    def is_ready(self):
        with suppress(ConnectionError):
            self._socket = socket.create_connection((self.host, self.port), timeout=180)
            self._stream = self._socket.makefile("rb")
            return self._read_message()
        return False

    def start(self):
        super().start()
        self.send_command("WebDriver:NewSession")
        self.send_command("WebDriver:SetWindowRect", width=1400, height=950)

    def stop(self):
        with suppress(OSError, AttributeError):
            self.send_command("Marionette:Quit")
            self._stream.close()
            self._socket.close()
            self.process.wait(60)
        super().stop()

    def send_command(self, name, **parameters):
        message = json.dumps([0, next(self._message_ids), name, parameters]).encode()
        self._socket.sendall(b"%d:%s" % (len(message), message))
        _, _, error, result = self._read_message()
        if error:
            raise ScriptError(error["message"])
        return result

    def evaluate_script(self, expression):
        script = f"const $ = (query) => document.querySelector(query); return {expression}"
        return self.send_command("WebDriver:ExecuteScript", script=script, args=[])["value"]

    def wait_for_expression(self, expression):
        def try_evaluate():
            # Scripts fail while a page is unloading or has not loaded yet.
            with suppress(ScriptError):
                return self.evaluate_script(expression)

        return wait_until(try_evaluate, description=expression, interval_s=0.2)

    def type_text(self, text):
        key_events = [
            {"type": event_type, "value": key}
            for key in text
            for event_type in ("keyDown", "keyUp")
        ]
        self.send_command(
            "WebDriver:PerformActions", actions=[{"type": "key", "id": "k", "actions": key_events}]
        )

    def drag_pointer(self, from_xy, to_xy):
        start, end = (
            {"type": "pointerMove", "x": int(x), "y": int(y)} for x, y in (from_xy, to_xy)
        )
        down, up = (
            {"type": event_type, "button": 0} for event_type in ("pointerDown", "pointerUp")
        )
        actions = [{"type": "pointer", "id": "m", "actions": [start, down, end, up]}]
        self.send_command("WebDriver:PerformActions", actions=actions)

    def _read_message(self):
        """Each message is its length in digits, a colon, and JSON."""
        digits = b""
        while (byte := self._stream.read(1)) != b":":
            if not byte:
                raise ConnectionError("Firefox has closed the connection")
            digits += byte
        return json.loads(self._stream.read(int(digits)))
