"""The main loop of a worker process, which reads commands from one pipe and replies on another."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Generator
from typing import Any, BinaryIO

from mm_conformance.protocol import progress, wire
from mm_conformance.protocol.codec import from_data
from mm_conformance.protocol.commands import COMMANDS
from mm_conformance.worker.host import Host, describe_error
from mm_conformance.worker.importing import import_early


def serve(read_fd: int, write_fd: int) -> None:
    """Carry out commands from `read_fd` until that pipe closes, and reply on `write_fd`."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # Shows where a worker hangs.
    for descriptor in (read_fd, write_fd):
        os.set_inheritable(descriptor, False)
    host = Host(early=import_early())
    with os.fdopen(read_fd, "rb") as calls, os.fdopen(write_fd, "wb") as replies:
        while calls.peek(1):
            _answer(host, wire.unpack(lambda size: bytearray(calls.read(size))), replies)


def _answer(host: Host, call: dict[str, Any], replies: BinaryIO) -> None:
    """Carry out one command, and send its progress, its partial results, and its value or error."""
    own_pid = os.getpid()

    def send(**content: Any) -> None:
        message = wire.pack({"id": call["id"], **content})
        if os.getpid() != own_pid:
            os._exit(0)  # An engine forked, and its child has come back here too.
        sys.stdout.flush()
        replies.writelines(message)
        replies.flush()

    progress.listen(lambda text: send(progress=text))
    command = from_data(COMMANDS[call["name"]], call["with"])
    try:
        value = host.obey(command)
        while isinstance(value, Generator):
            try:
                send(part=next(value))
            except StopIteration as end:
                value = end.value
        send(value=value)
    except Exception as error:
        traceback.print_exc()
        kind, message = describe_error(error, loading=command.is_loading)
        send(error=kind, message=message)
