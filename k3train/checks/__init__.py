"""Trying a config before a real run: timing its step, compiling it for absent devices, checking its mesh."""
