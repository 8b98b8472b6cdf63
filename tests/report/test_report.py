import base64
import html.parser
import io
import json
import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest

from k3train.cli.main import main
from k3train.errors import InputError
from k3train.report import curves, maps
from k3train.report.runs import Event, Series, Snapshot, read_runs, short_names


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = [], [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if tag == "img":
            self.images[attributes["alt"]] = base64.b64decode(attributes["src"].partition(",")[2]).decode()

    def handle_data(self, data):
        self.texts.append(data.strip())


def write_run(folder, rows, events=()):
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if events:
        (folder / "events.jsonl").write_text("".join(json.dumps(row) + "\n" for row in events))
    return folder


def losses(count):
    return [{"step": step, "loss": 5 / step, "batch_hash": "ab"} for step in range(1, count + 1)]


def series(values):
    result = Series()
    for step, value in enumerate(values, 1):
        result.add(step, value)
    return result


def marked(figure, marker):
    return [x for line in figure.axes[0].lines if line.get_marker() == marker for x in line.get_xdata()]


@pytest.fixture
def report(tmp_path):
    def report(*workdirs):
        assert main(["report", *map(str, workdirs), "--out", str(tmp_path / "page.html")]) == 0
        return Page(tmp_path / "page.html")

    return report


def test_runs_overlay_on_a_page_that_loads_nothing(tmp_path, report):
    layers = {"expert_load": {"2": [1, 3]}, "depth_weights": {"1.attention": [1, 0], "1.ffn": [0.5, 0.5]}}
    last = {"step": 4, "loss": 1.25, "tokens_per_second": 1234.5, "layers": layers}
    events = [{"step": 2, "event": "resume", "detail": "on 8 devices", "time": 86400.5}]
    first = write_run(tmp_path / "a" / "run", [*losses(3), last], events)
    page = report(first, write_run(tmp_path / "b" / "run", losses(9)), f"{first}/")
    assert list(page.images) == ["Loss", "Tokens a second", "a/run, step 4"]
    assert {"Expert load", "AttnRes depth map", "b/run", "1.250", "1,234", "on 8 devices"} <= set(page.texts)
    assert "1970-01-02 00:00:00 UTC" in page.texts
    colors = {attributes["style"][-7:] for tag, attributes in page.tags if tag == "i"}
    assert len(colors) == 2 and all(f"stroke: {color}" in page.images["Loss"] for color in colors)
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert len(links) == 4 and all(link.startswith("data:") for link in links)


def test_users_text_stays_text(tmp_path, report):
    name = '_<img src=x onerror=alert(1)> "$\\frac{$ & {{ 1 }} 中文'
    source, detail = f"</title><script>{name}", f"</table>{name}"
    sources = {source: {"loss": 2.0}, "_$x$": {"loss": 3.0}}
    row = {"step": 1, "eval_sources": sources, "layers": {"expert_load": {"$\\frac{$": [1, 2]}}}
    page = report(write_run(tmp_path / name, [row], [{"step": 0, "event": source, "detail": detail}]))
    assert {name, source, detail} <= set(page.texts)
    assert list(page.images) == [f"Held-out loss: {source}", "Held-out loss: _$x$", f"{name}, step 1"]
    assert "script" not in dict(page.tags)


def test_a_folder_name_that_is_not_unicode(tmp_path, report):
    assert "caf\\udce9" in report(write_run(tmp_path / "caf\udce9", losses(1))).texts


def test_only_what_was_logged_is_plotted(tmp_path, report):
    row = {
        "step": 1,
        "loss": 5.0,
        "lr": 0.0,
        "max_logit": None,
        "layers": {"expert_load": {}, "max_logit": {}},
    }
    page = report(write_run(tmp_path / "dense", [row]), write_run(tmp_path / "compiling", []))
    assert list(page.images) == ["Loss", "Learning rate"] and "Expert load" not in page.texts
    (tmp_path / "compiling" / "metrics.jsonl").rename(tmp_path / "compiling" / "events.jsonl")
    assert "No step has logged a number yet." in report(tmp_path / "compiling").texts


def test_the_figures_of_a_users_sublayer_are_plotted(tmp_path, report):
    layers = {"gate": {"1": 1, "3": 2.0}, "heads": {"1": [1, 2]}, "tag": {"1": "a"}, "idle_experts": {"2": 0}}
    rows = [{"step": 1, "layers": layers}, {"step": 2, "layers": {"gate": {"1": None, "3": 2.0}}}]
    run = write_run(tmp_path / "run", rows)
    assert list(report(run).images) == ["gate, mean over layers"]
    np.testing.assert_array_equal(read_runs([str(run)])[0].layers["gate"].values, [1.5, np.nan])


def test_names_are_as_short_as_tells_them_apart():
    paths = ["/x/a/run", "/x/b/run", "/y/b/run", "/x/other", "/run", "gs://bucket/a/run"]
    assert short_names(paths) == ["x/a/run", "x/b/run", "y/b/run", "other", "/run", "bucket/a/run"]


@pytest.mark.parametrize("tail, steps", [(b'{"step": 3, "lo', 2), (b'{"a": "\xc3', 2), (b'{"step": 3}', 3)])
def test_a_half_written_last_line_is_left_out(tmp_path, tail, steps):
    metrics = write_run(tmp_path / "run", losses(2)) / "metrics.jsonl"
    metrics.write_bytes(b"\xef\xbb\xbf" + metrics.read_bytes().replace(b"\n", b"\r\n\r\n") + tail)
    assert read_runs([str(metrics.parent)])[0].last_step == steps


@pytest.mark.parametrize(
    "line, problem",
    [
        ('{"step": 3, "lo', "not JSON"),
        ('{"loss": 1}', "'step' is missing"),
        ('{"step": 2}', "above 2"),
        ("[3]", "not a row"),
        ('{"step": 3, "layers": {"expert_load": {"1": 4}}}', "a list of numbers"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, problem):
    with open(write_run(tmp_path / "run", losses(2)) / "metrics.jsonl", "a") as file:
        print(line, file=file)
    with pytest.raises(InputError, match=f"metrics.jsonl, line 3: .*{problem}"):
        read_runs([str(tmp_path / "run")])


def test_only_an_earlier_report_is_replaced(tmp_path, report, capsys):
    run = write_run(tmp_path / "run", losses(2))
    assert report(run).images == report(run).images
    before = (run / "metrics.jsonl").read_bytes()
    for out in (run, run / "metrics.jsonl", run / "metrics.jsonl" / "page.html"):
        assert main(["report", str(run), "--out", str(out)]) == 2
        assert f"--out: {out}" in capsys.readouterr().err
    assert (run / "metrics.jsonl").read_bytes() == before
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "new.html")]) == 2
    assert "has no metrics.jsonl" in capsys.readouterr().err and not (tmp_path / "new.html").exists()


def test_a_million_steps_keep_their_spikes_and_nulls():
    values = [2.0] * 1_000_000
    values[123_456], values[777_776] = 9.0, None
    figure = curves.curve([curves.Line(series(values), "red", [])], len(values), "free")
    means = figure.axes[0].lines[0].get_ydata()
    assert len(means) == curves.MOST_POINTS and means.min() == 2 and means.max() < 2.01
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    step, peak = band[band[:, 1].argmax()]
    assert peak == 9 and abs(step - 123_457) <= 1000
    assert marked(figure, "x") == [777_777]


def test_the_close_up_leaves_out_the_first_fall():
    line = curves.Line(series([9.0] * 10 + [2.0, 1.0] * 45), "red", [])
    assert curves.curve([line], 100, "close-up").axes[0].get_ylim() == pytest.approx((0.95, 2.05))


def test_restarts_and_lone_points_are_marked():
    events = [Event(step, kind, "", None) for step, kind in [(0, "start"), (7, "resume"), (20, "rollback")]]
    figure = curves.curve([curves.Line(series([1.0] * 40 + [None, 2.0]), "red", events)], 42, "free")
    assert (marked(figure, "v"), marked(figure, "D")) == ([7], [20])
    assert np.flatnonzero(figure.axes[0].lines[0].get_markevery()).tolist() == [41]


def test_every_expert_of_k3_has_its_own_cell(tmp_path, report):
    load = {str(layer): [100] * 896 for layer in sorted(range(1, 94), key=str)}
    load["10"][895], load["93"][3] = 0, 400
    rows = [
        {"step": 1, "layers": {"expert_load": load}},
        {"step": 2, "layers": {"expert_load": {"1": [None]}}},
    ]
    svg = report(write_run(tmp_path / "k3", rows)).images["k3, step 1"]
    png = base64.b64decode(re.search(r'data:image/png;base64,([^"]*)', svg)[1])
    cells = matplotlib.image.imread(io.BytesIO(png))[..., :3]
    assert cells.shape == (93, 896, 3)
    assert np.argwhere(cells.min(-1) < 0.9).tolist() == [[9, 895], [92, 3]]
    assert not cells[9, 895].any() and cells[92, 3].argmax() == 0


def test_the_depth_map_is_in_model_order_and_hides_absent_blocks():
    weights = np.array([[0.2, 0.3, 0.5], [0.6, 0, 0.4], [1, 0, 0]])
    axes = maps.depth_weights(Snapshot(1, ["10.attention", "2.ffn", "2.attention"], weights)).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == [
        "2\nattention",
        "2\nffn",
        "10\nattention",
    ]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["embedding", "block 1", "open block"]
    assert axes.images[0].get_array().tolist() == [[1, 0.6, 0.2], [None, None, 0.3], [None, 0.4, 0.5]]


def test_the_command_needs_no_jax(tmp_path):
    write_run(tmp_path / "run", [])
    code = "import sys, k3train.cli.main as m; sys.exit(m.main(['report', 'run']) or 'jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
    assert "run" in Page(tmp_path / "report.html").texts
