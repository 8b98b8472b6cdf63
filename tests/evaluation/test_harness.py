"""Local tasks through lm-eval's own harness, against the model's logits."""

import json
import math
import re

import numpy as np
import pytest
import yaml

from k3train.cli.main import main
from k3train.core.params import fill, values
from k3train.errors import InputError, K3Error
from k3train.evaluation.harness import HarnessModel
from k3train.evaluation.tasks import open_tasks, run_tasks
from tests.evaluation.plain import EOS, TOKENIZER, chosen, greedy, toy_model, write_lines

pytest_plugins = ["tests.trainer.fixtures"]

SEQ_LEN, NEW = 40, 6
QUESTIONS = [
    {"text": "The cat sat on the", "choices": ["mat", "moon", "é"], "label": 0},
    {"text": "Two and two:", "choices": ["five", "4", "twenty-two"], "label": 1},
    {"text": "A question that is longer than any row can be:", "choices": ["a", "b", "cc"], "label": 2},
    {"text": "Dogs", "choices": ["bark", "run", "sit"], "label": 1},
]
PAGES = ["a", "the dog ran", "x" * SEQ_LEN, "under a log, and then under a mat; " * 3]


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    import datasets

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


def write_task(folder, name, records, kind, metric, **keys):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_lines(folder / f"{name}.jsonl", records)}},
        "test_split": "test",
        "output_type": kind,
        "doc_to_text": "{{text}}",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": metric}],
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | keys))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    choice = {"doc_to_choice": "choices", "doc_to_target": "label", "fewshot_split": "test"}
    write_task(folder, "choose", QUESTIONS, "multiple_choice", "acc", **choice, tag="scored")
    pages = [{"text": page} for page in PAGES]
    write_task(folder, "read", pages, "loglikelihood_rolling", "bits_per_byte", doc_to_text="", tag="scored")
    settings = {"until": ["\n\n"], "max_gen_toks": NEW}
    write_task(folder, "write", QUESTIONS, "generate_until", "exact_match", generation_kwargs=settings)
    write_task(folder, "last", QUESTIONS, "loglikelihood", "perplexity")
    write_task(folder, "broken", QUESTIONS, "loglikelihood", "acc", doc_to_text="{{missing}}")
    write_task(folder, "unsafe", QUESTIONS, "loglikelihood", "acc", unsafe_code=True)
    return str(folder)


@pytest.fixture(scope="module")
def model():
    return HarnessModel(toy_model(), "bytes", seq_len=SEQ_LEN, batch_size=3)


def evaluate(model, folder, name):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    found = simple_evaluate(model=model, tasks=[name], task_manager=manager)
    return found["results"][name], [sample["filtered_resps"] for sample in found["samples"][name]]


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, own, index) for index, own in enumerate(arguments)]


def likelihood(context, continuation):
    ids = [*(context.encode() or [EOS]), *continuation.encode()]
    return chosen(ids[-SEQ_LEN - 1 :])[-len(continuation.encode()) :].sum()


def check_choices(model, folder):
    result, answers = evaluate(model, folder, "choose")
    expected = np.array([[likelihood(x["text"], f" {choice}") for choice in x["choices"]] for x in QUESTIONS])
    np.testing.assert_allclose(np.array(answers)[..., 0], expected, rtol=1e-5)
    assert result["acc,none"] == np.mean(expected.argmax(1) == [x["label"] for x in QUESTIONS])


def check_generation(model, folder):
    expected = [TOKENIZER.decode(greedy(x["text"].encode()[-SEQ_LEN:], NEW)) for x in QUESTIONS]
    assert evaluate(model, folder, "write")[1] == [[text] for text in expected]


def test_multiple_choice(model, folder):
    check_choices(model, folder)


def test_perplexity_uses_the_windows_of_the_harness(model, folder):
    from lm_eval.utils import get_rolling_token_windows

    def total(page):
        windows = get_rolling_token_windows(list(page.encode()), EOS, SEQ_LEN, 1)
        return sum(chosen([*seen, scored[-1]])[-len(scored) :].sum() for seen, scored in windows)

    result, answers = evaluate(model, folder, "read")
    expected = np.array([total(page) for page in PAGES])
    np.testing.assert_allclose(np.ravel(answers), expected, rtol=1e-5)
    bits = -expected.sum() / math.log(2) / sum(map(len, PAGES))
    assert result["bits_per_byte,none"] == pytest.approx(bits, rel=1e-5)


def ascii_start(count):
    """A prompt that the model goes on from with `count` distinct ASCII characters, and those."""
    for prompt in (f"{number}:" for number in range(500)):
        if len(set(made := greedy(prompt.encode(), count))) == count and max(made) < 128:
            return prompt, bytes(made).decode()
    raise AssertionError("the toy model writes no ASCII")


def test_only_the_greedy_continuation_is_called_greedy(model):
    prompt, made = ascii_start(2)
    pairs = (prompt, made), (prompt, made[0] + "é"), (prompt, "é" + made[1])
    assert [is_greedy for _, is_greedy in model.loglikelihood(requests(*pairs))] == [True, False, False]


def test_empty_sides_and_spaces(model):
    found = model.loglikelihood(requests(("", "cat"), (" ", "cat"), ("a ", "cat"), ("a", "")))
    expected = likelihood("", "cat"), likelihood("", " cat"), likelihood("a", " cat"), 0
    np.testing.assert_allclose([total for total, _ in found], expected, rtol=1e-5)
    assert model.loglikelihood_rolling(requests(("",))) == [0]


def test_a_token_that_spans_the_join_is_split(monkeypatch):
    model = HarnessModel(toy_model(), "bytes")
    monkeypatch.setattr(
        model._tokenizer, "encode", lambda text: np.array([*text.replace("ab", "X").encode()])
    )
    monkeypatch.setattr(model._tokenizer, "decode", lambda ids: bytes(list(ids)).replace(b"X", b"ab"))
    assert [bytes(ids.tolist()) for ids in model._pair("ab a", "b ab")] == [b"X a", b"b X"]


def test_generation(model, folder):
    check_generation(model, folder)


def test_each_generation_stops_at_its_own_first_string(model):
    prompt, made = ascii_start(3)
    stops = [made[2], made[1:]], [made[2], ""], made[0], []
    asked = [(text, {"until": until, "max_gen_toks": 3}) for until in stops for text in (prompt,) * 3]
    assert model.generate_until(requests(*asked))[::3] == [made[:1], made[:2], "", made]


@pytest.mark.long
def test_repeats_of_a_sampled_request_differ(model):
    settings = {"until": [], "max_gen_toks": NEW, "do_sample": True, "temperature": 1.0}
    assert len(set(model.generate_until(requests(*[("cat", settings)] * 6)))) == 6


@pytest.mark.long
def test_a_mesh_changes_nothing(folder):
    model = HarnessModel(toy_model(data=2, context=2, stage=2), "bytes", seq_len=SEQ_LEN)
    check_choices(model, folder)
    test_only_the_greedy_continuation_is_called_greedy(model)
    check_generation(model, folder)


def test_lengths_are_bucketed():
    model, shapes = HarnessModel(toy_model(), "bytes", seq_len=300, batch_size=100), []

    def run(read, batches, *shape):
        shapes.append(shape)
        return [dict.fromkeys(("row_loss", "row_misses"), np.zeros(100, int))] * batches

    model._scorer.run = run
    model.loglikelihood_rolling(requests(*(("x" * length,) for length in range(700))))
    assert shapes == [(100, 300), (100, 256), (100, 128), (100, 64)]


def test_shots_and_a_limit_reach_the_harness(model, folder, capsys):
    found = run_tasks(model, open_tasks(["choose", "last"], folder, 1), 2)
    assert found["n-shot"] == {"choose": 1, "last": 1}
    assert found["n-samples"]["choose"] == {"original": 4, "effective": 2}
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "splits",
    [{}, {"test_split": None, "validation_split": "test", "fewshot_split": "test"}],
    ids=["no fewshot_split", "scored on validation"],
)
def test_a_question_is_never_among_its_own_examples(tmp_path, splits):
    write_task(tmp_path, "own", QUESTIONS, "loglikelihood", "acc", doc_to_target="yes", **splits)
    [task] = open_tasks(["own"], str(tmp_path), 3).chosen
    for question in QUESTIONS * 3:
        context = task.fewshot_context(question, 3)
        assert [context.count(each["text"]) for each in QUESTIONS] == [1] * 4


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"top_k": 5, "temperature": 1.0, "do_sample": True}])
def test_a_way_of_decoding_that_we_lack_is_refused(model, setting):
    plain = {"until": ["\n"], "max_gen_toks": 0}
    assert model.generate_until(requests(("cat", plain | {"num_beams": 1, "top_k": 5}))) == [""]
    with pytest.raises(InputError, match=f"asks for {next(iter(setting))}="):
        model.generate_until(requests(("cat", plain | setting)))


@pytest.mark.long
def test_the_command(unbroken, folder, capsys):
    words = ["eval", str(unbroken), "--task-dir", folder]
    assert main([*words, "--tasks=scored,write", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["results"]
    assert found.keys() == {"choose", "read", "write"} and 0 < found["read"]["bits_per_byte,none"] < 9
    assert main([*words, "--tasks=choose"]) == 0
    assert re.search(rf"choose +0 +acc +{found['choose']['acc,none']:.4f}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("names", "shots", "message"),
    [
        (["broken"], None, "broken cannot be loaded: UndefinedError: 'missing'"),
        (["unsafe"], None, "unsafe runs code that the model writes"),
        (["scored", "read"], None, "scored and read both hold read"),
        (["choose"], 4, "--shots: choose has only 3 examples"),
        pytest.param(["chooose"], None, "no task 'chooose'. Did you mean choose?", marks=pytest.mark.long),
    ],
)
def test_bad_tasks(folder, names, shots, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_tasks(names, folder, shots)


def test_bad_folders(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        open_tasks(["mine"], str(tmp_path / "lost"), None)
    (tmp_path / "mine.yaml").write_text("task: [mine")
    with pytest.raises(InputError, match="mine.yaml is not valid YAML"):
        open_tasks(["mine"], str(tmp_path), None)


def test_a_task_that_fails_or_scores_nothing_is_named(model, tmp_path):
    choice = {"doc_to_choice": "choices", "doc_to_target": "label"}
    holed = [QUESTIONS[0], QUESTIONS[1] | {"choices": None}]
    write_task(tmp_path, "holed", holed, "multiple_choice", "acc", **choice)
    write_task(tmp_path, "unsuited", QUESTIONS, "multiple_choice", "bits_per_byte", **choice)
    write_task(tmp_path, "greedy", QUESTIONS, "multiple_choice", "acc", **choice, num_fewshot=9)
    for name, message in {"holed": "a document", "unsuited": "scored nothing", "greedy": "has only"}.items():
        with pytest.raises(InputError, match=message):
            run_tasks(model, open_tasks([name], str(tmp_path), None), None)


def test_a_broken_model_gets_no_score():
    broken = fill(toy_model(), {"lm_head": values(toy_model())["lm_head"] * np.nan})
    with pytest.raises(K3Error, match="not finite"):
        HarnessModel(broken, "bytes", seq_len=SEQ_LEN, batch_size=3).loglikelihood(requests(("a", "b")))
