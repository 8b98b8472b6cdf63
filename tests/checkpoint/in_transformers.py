"""A user's script, in which k3train cannot be imported: `QUESTIONS.json` in, `QUESTIONS.json.pickle` out."""

import json
import pathlib
import pickle
import sys

sys.modules.update(dict.fromkeys(("k3train", "jax", "compressed_tensors")))

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def load(path, dtype=torch.float32):
    options = {"trust_remote_code": True, "output_loading_info": True, "dtype": dtype}
    model, report = AutoModelForCausalLM.from_pretrained(path, **options)
    assert not any(report.values()), report
    return model


def logits(path, ids):
    model, ids = load(path), torch.tensor(ids)
    whole, first = model(ids, labels=ids), model(ids[:, :3])
    parts = [first.logits, *(model(x, past_key_values=first[1]).logits for x in (ids[:, 3:4], ids[:, 4:]))]
    stored = load(path, "auto")
    stored.save_pretrained(f"{path}-saved")
    return {
        "whole": whole.logits.numpy(),
        "loss": whole.loss.item(),
        "cached": torch.cat(parts, 1).numpy(),
        "as_stored": stored(ids).logits.float().numpy(),
    }


def generation(path, prompts):
    model, width = load(path), max(map(len, prompts))
    ids, mask = (
        torch.tensor([[0] * (width - len(row)) + row for row in rows])
        for rows in (prompts, [[1] * len(row) for row in prompts])
    )
    lengths, found = [], {}
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    for name, options in {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 3}}.items():
        for use_cache in (True, False):
            torch.manual_seed(0)
            options |= {"use_cache": use_cache, "max_new_tokens": 6, "eos_token_id": 10**6}
            found[name, use_cache] = model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()
    errors = []
    for options in ({"attention_mask": mask.flip(1).roll(-1, 1)}, {"pixel_values": ids}):
        try:
            model(ids, **options)
        except ValueError as error:
            errors.append(str(error))
    return found | {"lengths": lengths[:6], "errors": errors}


def templates(path, cases):
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    return [
        tokenizer.apply_chat_template(x.pop("messages"), return_dict=True, **x)["input_ids"] for x in cases
    ]


def replies(path, conversations):
    tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=True, padding_side="left")
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    inputs = tokenizer.apply_chat_template(conversations, **options)
    return load(path).generate(**inputs, max_new_tokens=100)[:, inputs["input_ids"].shape[1] :].tolist()


torch.set_grad_enabled(False)
questions = json.loads(pathlib.Path(sys.argv[1]).read_text())
answers = [globals()[name](*arguments) for name, *arguments in questions]
pathlib.Path(f"{sys.argv[1]}.pickle").write_bytes(pickle.dumps(answers))
