"""An interactive bash on a pseudo-terminal, for what only keys can do."""

import os
import pty
import select
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from tests.rigs.needs import until
from tests.rigs.workspace import YURT

CTRL_C, CTRL_Z, CTRL_BACKSLASH = "\x03", "\x1a", "\x1c"
# It fills the file `ready` itself, and then waits. After `echo >ready; sleep 3000` a Ctrl-C may be
# lost, since dash drops one that comes while it starts a command.
AWAITS_CTRL_C = "tail -f /etc/passwd >ready"


class Terminal:
    def __init__(self, work):
        self.screen, self._is_open = "", True
        self._ours, theirs = pty.openpty()
        path = f"{Path(YURT).parent}:{work.env['PATH']}"
        # The tests may themselves run in the background, where INT and QUIT are ignored.
        shell = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "--noprofile"]
        self._shell = subprocess.Popen(
            [*work.prefix, *shell, "--noediting", "-i"],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=work.path,
            env=work.env | {"PATH": path, "HISTFILE": os.devnull, "TERM": "xterm"},
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while self._is_open:
                if select.select([self._ours], [], [], 0.05)[0]:
                    self.screen += os.read(self._ours, 65536).decode(errors="replace")

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def await_text(self, text):
        try:
            until(lambda: text in self.screen, f"{text!r} on the screen")
        except AssertionError:
            print(repr(self.screen))
            raise

    def close(self):
        self._shell.send_signal(1)
        self._shell.wait()
        # Or it would go on to read from the next terminal that gets this descriptor.
        self._is_open = False
        self._reader.join()
        os.close(self._ours)
