"""Runs cloud clients in a network that has nothing but loopback, as they look for metadata servers."""

import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

PORT = 9000
S3_SERVER = ("s3fs", "moto", "flask_cors")
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
_ISOLATE = [*_UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def cloud_environment(gcs_port=PORT):
    """Points the clients at loopback, and switches their look-ups off."""
    gcs = f"127.0.0.1:{gcs_port}"
    return {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCE_METADATA_ROOT": gcs,
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
        "JAX_PLATFORMS": "cpu",
        "NO_GCE_CHECK": "true",
        "STORAGE_EMULATOR_HOST": f"http://{gcs}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{gcs}",
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
    }


def require_namespace(isolate):
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")


def run_python(home, *words, needs):
    """Its standard output. The test is skipped if a module that it `needs` is not installed."""
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    require_namespace(_ISOLATE)
    root = pathlib.Path(__file__).parents[1]
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(root), **cloud_environment()}
    return subprocess.check_output([*_ISOLATE, sys.executable, *words], cwd=home, env=env, encoding="utf-8")
