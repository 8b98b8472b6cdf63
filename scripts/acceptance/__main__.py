import signal
import sys

from acceptance.runner import main

# A part has a process group of its own, which only the way out of `run_part` ends.
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, lambda number, _: sys.exit(128 + number))
sys.exit(main(sys.argv[1:]))
