"""The models that `golf bench mixer` measures on, behind one interface: ours, and one that we did not train."""

import argparse
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from golf import inside as gpt
from golf.bench.timing import local_job
from golf.data.build.documents import Reader
from golf.data.build.inputs import find_inputs
from golf.errors import UserError, require

ALWAYS = {"MIXER_ENABLED": "1", "MAX_EVAL_SECONDS": "0"}


@dataclass
class Subject:
    job: gpt.Job
    tokens: np.ndarray
    bos_id: int
    sizes: np.ndarray  # The bytes of each target.
    counted: np.ndarray  # Whether each target is part of the figures.
    evaluation: str
    score: Callable[[gpt.Correction], None]  # Takes a mixer through all the stages.
    store: np.ndarray  # The tokens of --store, which the model never reads.
    head: Tensor | None = None  # [V, D], of a model from another domain.
    states: list[Tensor] = field(default_factory=list)  # What `score` has given that head, if there is a store.


def mixer_job() -> gpt.Job:
    """With the user's settings of the mixer, and of nothing else."""
    return local_job({name: value for name, value in os.environ.items() if name.startswith("MIXER_")} | ALWAYS)


def _own_model(args: argparse.Namespace, path: Path) -> Subject:
    saved = gpt.read_model(path)
    given = {"DATA_PATH": args.data, "TOKENIZER_PATH": args.tokenizer, "START_FROM": path}
    env = {**os.environ, **ALWAYS, **{name: str(value) for name, value in given.items() if value}}
    cfg = gpt.Config.from_env(env, saved["config"])
    data = gpt.Dataset(cfg, gpt.Log(silent=True))
    if saved["tokenizer"]["sha256"] != data.tokenizer.sha256:
        raise UserError(f"{path} needs the tokenizer {saved['tokenizer']['name']}. Give its data with --data.")
    job = gpt.fit_machine(replace(local_job({}), cfg=replace(cfg, vocab_size=data.tokenizer.vocab_size)))
    bos_id = data.tokenizer.bos_id
    model = gpt.build_model(job, bos_id)
    gpt.set_weights(gpt.saved_weights(model), saved["weights"])
    edges = gpt.document_edges(data.val, bos_id)[: args.documents and args.documents + 1]
    tokens = data.val[: edges[-1] + 1]
    spelt = data.tokenizer.target_bytes(data.val)
    sizes = spelt[: edges[-1]] * (data.val_bytes / spelt.sum())  # A sidecar may count otherwise than the tokens spell.
    store = data.training_tokens(args.store) if args.store else data.val[:0]

    def score(mixer: gpt.Correction) -> None:
        evaluator = gpt.evaluator_for(job, model, "mixer")
        stages = gpt.CorrectedStages(evaluator, tokens, [])
        stages.corrections = [mixer]
        card = gpt.Scorecard(tokens, job.world, stages)
        evaluator.score(card)
        card.close()

    return Subject(job, tokens, bos_id, sizes, np.ones(len(sizes), bool), gpt.model_mode(cfg), score, store)


def _read_texts(args: argparse.Namespace, path: Path, most: int | None) -> list[str]:
    inputs = find_inputs([path], args.format, Path(os.devnull))
    documents = (text for text in Reader(args.text_field, args.separator).read(inputs) if text.strip())
    texts = [text.decode() for text in itertools.islice(documents, most)]
    if not texts:
        raise UserError(f"{path} holds no text. Give a file of documents.")
    return texts


def _open_pretrained(name: str, length: int) -> tuple[Any, Any]:
    transformers = require("transformers", "bench")
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is neither a model.bin nor a Hugging Face model ({gpt.first_line(error)}).") from None
    if tokenizer.eos_token_id is None:
        raise UserError(f"{name} has no end-of-text token to open a document with. Choose a model like GPT-2.")
    context = getattr(model.config, "max_position_embeddings", length + 1)
    if length >= context:
        raise UserError(f"{name} reads {context} tokens, the first of them a marker. Give --length {context - 1}.")
    return tokenizer, model


def _pretrained_model(args: argparse.Namespace) -> Subject:
    texts = _read_texts(args, args.text, args.documents)
    store_texts = _read_texts(args, args.store, None) if args.store else []
    job = mixer_job()
    tokenizer, model = _open_pretrained(args.model, args.length)
    model.to(job.world.device)
    job = replace(job, cfg=replace(job.cfg, vocab_size=model.config.vocab_size))
    marker = tokenizer.eos_token_id
    options = {"add_special_tokens": False, "split_special_tokens": True, "truncation": True, "max_length": args.length}

    def encode(texts: list[str]) -> np.ndarray:
        documents = (ids for text in texts if (ids := tokenizer(text, **options)["input_ids"]))
        return np.concatenate([*(np.array([marker, *ids]) for ids in documents), [marker]])

    store = encode(store_texts)[:-1]
    tokens = encode(texts)
    sizes = np.zeros(len(tokens) - 1)
    for first, end in itertools.pairwise(gpt.document_edges(tokens, marker)):
        sizes[first] = len(tokenizer.decode(tokens[first + 1 : end]).encode())  # All on a document's first target.
    head = model.get_output_embeddings()
    states: list[Tensor] = []
    if args.store:
        head.register_forward_pre_hook(lambda _, given: states.append(given[0][0].cpu()))

    def score(mixer: gpt.Correction) -> None:
        stage_of_end = {stage.stop: stage for stage in mixer.steps}
        for first, end in tqdm(list(itertools.pairwise(mixer.edges)), unit="document", disable=None, leave=False):
            with torch.no_grad():
                log_probs = model(mixer.inputs[None, first:end], use_cache=False).logits[0].log_softmax(1)
            for _ in gpt.corrected_tiles([mixer], log_probs, np.arange(end - first), np.arange(first, end)):
                pass
            if stage := stage_of_end.get(end):
                list(mixer.learn(stage, tokens[stage.start + 1 : stage.stop + 1]))

    # A document that was cut short does not really end where its marker stands, so markers are left out.
    counted = tokens[1:] != marker
    return Subject(job, tokens, marker, sizes, counted, "plain", score, store, head.weight.data, states)


def load_subject(args: argparse.Namespace) -> Subject:
    path = Path(args.model)
    if (path / "model.bin").is_file():
        path /= "model.bin"
    if path.is_file() or path.suffix in (".bin", ".pt"):
        if args.text:
            raise UserError("a model of ours reads shards. Make them with `golf data build`, and give --data.")
        return _own_model(args, path)
    if not args.text or args.data or args.tokenizer:
        raise UserError(f"{args.model} is no model.bin. For a Hugging Face model, give --text FILE and no shards.")
    return _pretrained_model(args)
