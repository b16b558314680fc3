"""What the functions of an exported model return."""

from enum import IntEnum


class ExportStatus(IntEnum):
    AS_WRITTEN = -1
    """The accuracy guard has tripped, so the next form must run. No caller sees this one."""
    OK = 0
    BAD_SIZE = 1
    BAD_BUFFER = 2
    BAD_INDEX = 3
    BAD_VALUE = 4
    BAD_ARGUMENT = 5
    BAD_WEIGHTS = 6
    BAD_CPU = 7
    NO_MEMORY = 8
    NO_ROOM = 9
    NO_ENTROPY = 10


MESSAGES = {
    ExportStatus.OK: "no error",
    ExportStatus.BAD_SIZE: "a size is out of range",
    ExportStatus.BAD_BUFFER: "a buffer does not fit the shape of its array, or an output overlaps another buffer",
    ExportStatus.BAD_INDEX: "an index is out of range",
    ExportStatus.BAD_VALUE: "the data fails a check of the graph, such as an assertion",
    ExportStatus.BAD_ARGUMENT: "a pointer is null, or the number of threads or of an array is out of range",
    ExportStatus.BAD_WEIGHTS: "the file of weights cannot be read, is damaged, or was not exported with this code",
    ExportStatus.BAD_CPU: "this CPU lacks instructions that the model was compiled for",
    ExportStatus.NO_MEMORY: "out of memory",
    ExportStatus.NO_ROOM: "a size that depends on the data is outside the range that the plan has room for",
    ExportStatus.NO_ENTROPY: "the system gives no random bytes",
}
