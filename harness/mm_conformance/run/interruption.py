"""Turns the first SIGINT, SIGTERM or SIGHUP into a `KeyboardInterrupt`, and ignores later ones."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mm_conformance.errors import ConformanceError

_RETRY_SECONDS = 0.05


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Raise `KeyboardInterrupt` in the block at the first SIGINT, SIGTERM or SIGHUP.

    Yield an event that is set once such a signal has come. Later signals are ignored, so that the
    run can tidy up. Outside the main thread, no signal is handled.
    """
    signalled = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield signalled
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    retry = threading.Timer(_RETRY_SECONDS, lambda: None)

    def stop(*_: object) -> None:
        # A runner follows SIGINT with SIGTERM, which must not cut the reports short.
        if not signalled.is_set():
            signalled.set()
            raise KeyboardInterrupt

    def signal_again() -> None:
        signalled.clear()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def on_swallowed(event: "sys.UnraisableHookArgs") -> None:
        """Send the signal again if Python has dropped its `KeyboardInterrupt`.

        Python drops an exception that is raised in a finaliser, and the run would then go on.
        """
        nonlocal retry
        if isinstance(event.exc_value, KeyboardInterrupt):
            retry = threading.Timer(_RETRY_SECONDS, signal_again)
            retry.start()
        else:
            hook(event)

    hook, sys.unraisablehook = sys.unraisablehook, on_swallowed
    before = [signal.signal(number, stop) for number in numbers]
    try:
        yield signalled
    except Exception as error:
        # An extension module that is interrupted as it loads raises ImportError.
        if signalled.is_set() and not isinstance(error, ConformanceError):
            raise KeyboardInterrupt from error
        raise
    finally:
        retry.cancel()
        sys.unraisablehook = hook
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
