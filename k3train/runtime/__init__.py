"""The process and its peers: devices, flags, signals, the lock and the watchdog."""
