"""Names for pipes, as the shell's `<(...)` gives them."""

import os
import threading
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def pipes():
    """Yields what gives a name for bytes. `then` follows them for ever."""

    def pipe(data, then=b""):
        reader, writer = os.pipe()

        def write():
            with suppress(BrokenPipeError), os.fdopen(writer, "wb") as file:
                file.write(data)
                while then:
                    file.write(then * 4096)

        thread = threading.Thread(target=write)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.close, reader)
        return f"/dev/fd/{reader}"

    with ExitStack() as stack:
        yield pipe
