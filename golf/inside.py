"""All that golf uses of this checkout's train_gpt.py. But for its five public names, a fork may rename or drop any.

The script is imported when a name is first used. That loads torch, which workers do not need and a mistyped option
should not wait for.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from golf.errors import UserError


class MissingName(UserError, AttributeError):
    """The script no longer has something that a command uses."""


if TYPE_CHECKING:
    from train_gpt import (  # noqa: F401, I001
        Attend, BACKENDS, Batch, CASEOPS, Config, CorrectedStages, Curvature, Dataset, Evidence, Exporter,
        FLOAT16, GPT, INT6_LEVELS, Job, Json, Levels, Linear, Loader, Log, MOST_BITS, Mixer, RECIPE_DATA,
        RUN_VERSION, RowCoder, SCYLLA, SP1024, Scorecard, Tokenizer, Trainer, Wait, Weights, World,
        attend_dense, bits_per_byte, build_model, check_version, corrected_tiles, cut_batch, declarations,
        describe_machine, document_bounds, document_edges, document_starts, evaluator_for, explain,
        export_levels, find_data, find_tokenizer, first_line, fit_machine, fuse_case_tokens, generation,
        given_knobs, gradient_curvature, initial_weights, input_curvature, is_artifact, judge_pairing,
        keep_compile_cache, launch_place, layer_route, layer_window, load_model, load_tokenizer, missing_shards,
        model_evidence, model_mode, native_dtype, outline, plan_microbatches, plan_step, prepare, probe_backend,
        random_tokens, read_artifact, read_manifest, read_model, read_shard, read_tokenmonster, reading, roles,
        sample_shards, sampled_losses, saved_weights, seconds_between, sequence_flops, sequence_lengths,
        set_weights, shard_length, softcap, table_names, weights_of, write_atomically,
        base_knobs, describe_model, knob_names, state_bytes, weight_shapes, why_inert,
        Correction, DECAYS, DOCUMENT_ORDERS, HISTORY, MATCHES, Matches, STORE_ORDERS, Tallies, match_features,
        next_edges, nominate, tally_features,
    )  # fmt: skip
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):  # Python's own machinery asks for such names.
            raise AttributeError(name)
        if not hasattr(script(), name):
            raise MissingName(f"this uses `{name}`, which {script_path()} no longer has. Put that name back.")
        return getattr(script(), name)


def script() -> ModuleType:
    return importlib.import_module("train_gpt")


def script_path() -> str:
    return str(script().__file__)
