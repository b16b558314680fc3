"""Makes Ctrl-C end a command soon and in silence, wherever it lands."""

import os
import signal
import sys
import threading
import time
from types import FrameType

STATUS = 128 + signal.SIGINT
GRACE_SECONDS = 1.0
"""For the command to clean up. Python hears of a signal only once LLVM or egglog has returned."""


class Interrupt:
    """Raises KeyboardInterrupt once, and ends the process if that has not done so in time.

    A command that sets a handler of its own, as a server does, takes over.
    """

    def __init__(self) -> None:
        self.has_come = False
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores it.
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            signal.signal(signal.SIGINT, self._raise)
            threading.Thread(target=self._watch, args=(reader,), name="interrupt", daemon=True).start()

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if not self.has_come:
            self.has_come = True
            # If it lands in a finalizer, Python can only print it.
            sys.unraisablehook = lambda unraisable: None
            raise KeyboardInterrupt

    def _watch(self, reader: int) -> None:
        while os.read(reader, 1)[0] != signal.SIGINT or signal.getsignal(signal.SIGINT) != self._raise:
            pass
        time.sleep(GRACE_SECONDS)
        os._exit(STATUS)
