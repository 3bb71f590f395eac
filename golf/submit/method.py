"""A run's settings in words, for a reviewer who has not read the script."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from string import Formatter
from typing import Any

from golf.script.frozen import as_variable

Knobs = Mapping[str, Any]
Sentence = tuple[Callable[[Knobs], object], str]  # When it applies, and what it says.


def always(knobs: Knobs) -> bool:
    return True


def on(*names: str) -> Callable[[Knobs], bool]:
    return lambda knobs: all(knobs[name] for name in names)


def chosen(name: str, value: str, *names: str) -> Callable[[Knobs], bool]:
    return lambda knobs: knobs[name] == value and on(*names)(knobs)


def frozen(mode: str) -> Callable[[Knobs], bool]:
    """LoRA cuts the text in its own way, whatever EVAL_MODE says."""
    return lambda knobs: knobs["eval_mode"] == mode and not chosen("ttt_mode", "lora", "ttt_enabled")(knobs)


MODEL: list[Sentence] = [
    (always, "A transformer of {num_layers} layers and width {model_dim}, with U-Net skips."),
    (always, "Attention has {num_heads} heads and {num_kv_heads} for keys and values."),
    (always, "The MLP is {mlp_mult} times as wide, with a squared `{mlp_activation}`."),
    (on("tie_embeddings"), "The table of {vocab_size} tokens is also the output layer."),
    (on("rope_dims"), "Rotary positions turn {rope_dims} dimensions of each head."),
    (
        on("window_attn_layers", "window_attn_size"),
        "Layer(s) {window_attn_layers} see only {window_attn_size} keys back.",
    ),
    (on("doc_mask"), "Attention stops at the start of each document."),
    (on("xsa_last_n"), "A position's own value is taken out of its attention output (XSA)."),
    (on("ve_enabled"), "Layer(s) {ve_layers} add an embedding of the token to their values."),
    (on("bigram_vocab_size"), "The input includes a table of {bigram_vocab_size} hashed token pairs."),
    (on("smear_enabled"), "Each input is blended with the one before it."),
    (on("smear_gate_enabled"), "A gate adds the previous token's embedding to each input."),
    (on("sparse_attn_gate_enabled"), "Each head's output is gated."),
    (on("skip_gates_enabled"), "The skips are gated."),
    (on("num_loops"), "Layers {loop_start} to {loop_end} run {num_loops} more time(s) with the same weights."),
    (on("parallel_start_layer"), "From layer {parallel_start_layer}, attention and MLP have a residual stream each."),
    (on("split_q_gain"), "A query's rotated dimensions and its others have a gain each."),
    (on("embed_scale_enabled"), "A learned vector scales the input embedding."),
    (on("num_loops", "loop_input_scaled"), "A looped layer's input is divided by the root of its number of passes."),
    (on("num_loops", "loop_vectors_enabled"), "A learned vector is added before each round of the loop."),
    (on("dense_sources"), "The last block and the head also draw on the input and on layer(s) {dense_sources} (MUDD)."),
]
TRAINING: list[Sentence] = [
    (always, "Each step takes {train_batch_tokens} tokens in sequences of {train_seq_len}."),
    (on("num_gpus_long"), "{num_gpus_long} of its {virtual_gpus} shares have sequences of {train_seq_len_long}."),
    (on("train_seq_schedule"), "Up to a share of the run they are shorter: {train_seq_schedule}."),
    (on("train_row_len"), "Within runs of {train_row_len} tokens, sequences are cut from each document's start."),
    (always, "Muon trains the matrices at rate {matrix_lr} with weight decay {muon_wd}, and AdamW trains the rest."),
    (on("mlp_wd"), "The MLPs' weight decay is {mlp_wd}."),
    (on("dense_lr"), "Dense connections train at rate {dense_lr}."),
    (on("muon_momentum_cooled"), "As the rate falls, Muon's momentum moves towards {muon_momentum_cooled}."),
    (on("max_wallclock_seconds"), "Training ends within {max_wallclock_seconds} seconds or {iterations} steps."),
    (on("ema_decay"), "The weights are averaged with a decay of {ema_decay}."),
    (on("swa_enabled"), "Late snapshots are averaged too."),
    (chosen("export", "int6", "late_qat_threshold"), "The last steps train on rounded weights."),
]
EXPORT: list[Sentence] = [
    (chosen("export", "int6"), "Matrices are rounded to 6 bits at most and tables to 8, and then compressed."),
    (chosen("export", "trellis"), "Weights are rounded along a trellis and entropy-coded."),
    (on("use_gptq"), "Rounding uses GPTQ, whose calibration reads training data and is counted as training time."),
]
EVALUATION: list[Sentence] = [
    (always, "The model is read back from its exported file, and every validation target is scored once."),
    (frozen("plain"), "The text is cut into consecutive pieces of {eval_seq_len} tokens."),
    (frozen("sliding"), "Windows of {eval_seq_len} tokens slide by {eval_stride}."),
    (frozen("stream"), "Each layer sees up to {eval_seq_len} tokens before the target."),
    (
        chosen("ttt_mode", "sgd", "ttt_enabled"),
        "After each chunk of {ttt_chunk_tokens} targets has been scored, all weights take {ttt_epochs} SGD step(s) "
        "on it at a rate of up to {ttt_lr}.",
    ),
    (
        chosen("ttt_mode", "lora", "ttt_enabled"),
        "Each document trains LoRA adapters of rank {ttt_lora_rank} from scratch, with a context of {eval_seq_len} "
        "tokens. They learn from each chunk of {ttt_chunk_size} targets only after it has been scored.",
    ),
    (
        on("mixer_enabled"),
        "A small network corrects the probabilities of {mixer_candidates} candidate tokens at each position, from "
        "counts of the text so far. It learns only from targets that have been scored.",
    ),
    (on("mixer_enabled", "mixer_store"), "It also looks for the present context in earlier documents."),
]
PARTS = {"Model": MODEL, "Training": TRAINING, "Export": EXPORT, "Evaluation": EVALUATION}
SECTIONS = {  # Of the script, whose stock code each part describes.
    "Model": {"Model", "Attention"},
    "Training": {"Optimizer", "Schedule", "Training"},
    "Export": {"Export"},
    "Evaluation": {"Evaluation", "Mixer"},
}


def _paragraph(sentences: list[Sentence], knobs: Knobs) -> str:
    shown = {name: as_variable(value).replace(",", ", ").removesuffix(".0") for name, value in knobs.items()}
    said = []
    for applies, sentence in sentences:
        with suppress(KeyError):  # An older script, or a fork, lacks some knobs.
            said += [sentence.format_map(shown)] if applies(knobs) else []
    return " ".join(said)


def _edited_paragraph(sentences: list[Sentence], knobs: Knobs) -> str:
    """The stock sentences may be untrue of edited code, so only their numbers are given."""
    names = []
    for applies, sentence in sentences:
        with suppress(KeyError):
            names += [name for _, name, _, _ in Formatter().parse(sentence) if name and applies(knobs)]
    numbers = {name.upper(): knobs[name] for name in names if not isinstance(knobs.get(name, ""), str)}
    settings = ", ".join(f"`{name}={as_variable(value)}`" for name, value in numbers.items())
    return "Its code was edited, so read that." + (f" Its settings include {settings}." if settings else "")


def describe(knobs: Knobs, edited_sections: Collection[str] = ()) -> list[str]:
    paragraphs = {
        title: (_paragraph if SECTIONS[title].isdisjoint(edited_sections) else _edited_paragraph)(sentences, knobs)
        for title, sentences in PARTS.items()
    }
    return [f"**{title}.** {paragraph}" for title, paragraph in paragraphs.items() if paragraph]
