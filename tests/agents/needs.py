"""Marks for tests that run code in a sandbox."""

import shutil

import pytest

sandboxed = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
compiled = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
