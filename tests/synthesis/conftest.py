import json

import pytest

from k3train.cli.main import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """A command's figures; or if it is to fail, its message."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == code
        out, err = capsys.readouterr()
        return " ".join(err.split()) if code else json.loads(out)

    return run
