"""The default data: the running interpreter's standard library, one document a file."""

import os
import sysconfig
import tokenize
import zlib
from pathlib import Path

import numpy as np

from k3train.data.sources import tokenizing
from k3train.data.sources.base import MemorySource
from k3train.data.sources.spans import Split
from k3train.errors import InputError
from k3train.tokenizers.base import Tokenizer

# Other people's packages; test suites, which many installations lack; and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
# Records of how and where the interpreter was built.
_BUILD_PREFIXES = ("config-", "_sysconfigdata", "sitecustomize")
_HELD_OUT_ONE_IN = 20


def _file_names(root: Path) -> list[str]:
    names = []
    for folder, folders, files in os.walk(root):
        folders[:] = [
            name for name in folders if name not in _LEFT_OUT and not name.startswith(_BUILD_PREFIXES)
        ]
        for name in files:
            if name.endswith(".py") and not name.startswith(_BUILD_PREFIXES):
                names.append(Path(folder, name).relative_to(root).as_posix())
    return sorted(names)


class StandardLibrary(MemorySource):
    """Holds out files by a hash of their names, so the same ones on every Python."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        root = Path(sysconfig.get_path("stdlib"))
        texts = {}
        for name in _file_names(root):
            with tokenize.open(root / name) as file:
                if (text := file.read()).strip():
                    texts[name] = text
        if not texts:
            raise InputError(f"{root} has no .py files to use as the default data. Set data.path.")
        data = tokenizing.tokenize(list(texts.values()), tokenizer)
        super().__init__(data._replace(hashes=None), tokenizer.eos_id)
        self._held = np.array([zlib.crc32(name.encode()) % _HELD_OUT_ONE_IN == 0 for name in texts])

    def split(self, share: float) -> Split:
        return self.blocks.partition(self._held & (share > 0))
