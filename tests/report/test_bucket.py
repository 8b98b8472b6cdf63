"""A report from and to S3, on a server in a network that has nothing but loopback."""

import pytest

from tests.offline import PORT, S3_SERVER, run_python

SCRIPT = f"""
import fsspec, moto.server
from k3train.cli.main import main

moto.server.ThreadedMotoServer("127.0.0.1", {PORT}, verbose=False).start()
s3 = fsspec.filesystem("s3")
s3.mkdir("bucket")
s3.pipe("bucket/run/metrics.jsonl", b"".join(b'{{"step": %d, "loss": 2}}\\n' % n for n in range(1, 200_001)))
for _ in range(2):
    assert main(["report", "s3://bucket/run", "--out", "s3://bucket/run/report.html"]) == 0
print(s3.cat("bucket/run/report.html").decode())
"""


@pytest.mark.long
def test_a_workdir_and_its_report_in_a_bucket(tmp_path):
    page = run_python(tmp_path, "-c", SCRIPT, needs=S3_SERVER)
    assert "<td>200,000</td>" in page and 'alt="Loss"' in page
