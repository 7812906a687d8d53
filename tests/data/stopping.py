"""A program that converts SOURCE again in each home folder, and is stopped by a real signal each time.

Usage: stopping.py SOURCE SIGNAL HOME... The nth process is stopped at its nth operation on a file.
"""

import os
import signal
import sys
from itertools import count

from rsfast.api.data import convert

FILE_OPERATIONS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"}


def convert_until(moment, source, stop, home):
    os.environ["RSFAST_HOME"] = home
    operations = count()

    def on_event(event, arguments):
        counts = event in FILE_OPERATIONS and (event != "open" or home in str(arguments[0]))
        if counts and next(operations) == moment:
            signal.raise_signal(stop)

    sys.addaudithook(on_event)
    convert(source)


if __name__ == "__main__":
    source, stop, *homes = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    convert(source)  # so that no child has anything left to import
    for moment, home in enumerate(homes):
        if child := os.fork():
            print("stopped" if os.waitpid(child, 0)[1] else "finished", flush=True)
            continue
        try:
            convert_until(moment, source, signal.Signals[stop], home)
            os._exit(0)
        finally:
            os._exit(1)
