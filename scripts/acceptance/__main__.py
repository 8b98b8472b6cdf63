import signal
import sys

from acceptance.runner import main

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _leave(number: int, _: object) -> None:
    """On the way out, `run_part` ends the part's processes. A second signal must not cut that short."""
    for each in _SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


for number in _SIGNALS:
    signal.signal(number, _leave)
sys.exit(main(sys.argv[1:]))
