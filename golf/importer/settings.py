"""The model's settings, each from the best source that has it: the tensors, the user, the log, or an assumption."""

import math
from collections.abc import Mapping
from typing import Any

from golf import inside as gpt
from golf.errors import UserError, user_errors
from golf.importer.checkpoint import listed
from golf.importer.layout import CAPS, LANES, Layout
from golf.script.frozen import as_variable

Knobs = dict[str, Any]

TENSORS, GIVEN, LOGGED, ASSUMED = "from the tensors", "given", "from the log", "assumed"
# What those scripts ran with, where no tensor tells. They are not read from our recipes, which may move on.
STARTER: Knobs = {
    "negative_slope": 0.0, "ln_scale": False, "rope_dims": 0, "rope_base": 10000.0, "xsa_last_n": 0,
    "logit_softcap": 30.0, "sparse_attn_gate_scale": 0.5, "num_loops": 0, "loop_start": 3, "loop_end": 5,
    "parallel_start_layer": 0, "doc_mask": False, "fuse_case_tokens": False, "train_seq_len": 1024,
    "eval_seq_len": 1024,
}  # fmt: skip
RECORD: Knobs = STARTER | {
    "negative_slope": 0.5, "ln_scale": True, "rope_dims": 16, "xsa_last_n": 11, "num_loops": 2,
    "parallel_start_layer": 8, "doc_mask": True, "train_seq_len": 2048, "eval_seq_len": 2560,
}  # fmt: skip
ASSUMPTIONS = {"baseline": STARTER, "frontier": RECORD}
EVAL_MODES = {"baseline": "plain", "frontier": "stream"}


def saved_knobs() -> list[str]:
    return [*gpt.knob_names("model"), "train_seq_len", "eval_seq_len"]


def as_words(knobs: Mapping[str, Any]) -> list[str]:
    return [f"{name.upper()}={as_variable(value)}" for name, value in knobs.items()]


def _parsed(variables: Mapping[str, str], names: list[str]) -> Knobs:
    return gpt.given_knobs({name: value for name, value in variables.items() if name.lower() in names})


class Settings:
    def __init__(self, layout: Layout, given: Mapping[str, str], logged: Mapping[str, str]) -> None:
        self.layout = layout
        self.warnings: list[str] = []
        self.recipe = self._recipe(given.get("RECIPE", "").strip())
        shape = layout.knobs()
        asked = _parsed(given, saved_knobs())
        try:
            told = _parsed(logged, saved_knobs())
        except user_errors() as error:
            raise UserError(f"in the log, {error} Mend that line, or omit --log.") from None
        if wrong := self._against_shape(asked, shape):
            raise UserError(f"{layout.path} does not have {listed(wrong)}. Leave that out: the tensors give the shape.")
        self.log_faults = self._against_shape(told, shape)
        if logged.get("MODEL_PARAMS", str(layout.parameters)) != str(layout.parameters):
            self.log_faults.append(f"{logged['MODEL_PARAMS']} parameters (it has {layout.parameters})")
        if self.log_faults:
            self.warnings.append(f"the log is of another model. {layout.path} does not have {listed(self.log_faults)}.")
        ranked = {ASSUMED: self._assumed(told | asked), LOGGED: told, GIVEN: asked, TENSORS: shape | self._cap(asked)}
        self.sources = {name: source for source, knobs in ranked.items() for name in knobs}
        self.values = {name: ranked[source][name] for name, source in self.sources.items()}
        if self.values["parallel_start_layer"] >= layout.layers:  # In the record, that turns the lanes off.
            self.values["parallel_start_layer"] = 0
        self.cfg = self._config()
        self._check_route()

    def _recipe(self, given: str) -> str:
        if given not in ("", *ASSUMPTIONS):
            raise UserError(f"RECIPE={given} is no script's to import. Give baseline (the starter) or frontier.")
        return given or ("frontier" if self.layout.is_banked or self.layout.has("skip_gates") else "baseline")

    def _against_shape(self, knobs: Knobs, shape: Knobs) -> list[str]:
        differing = [name for name in shape if knobs.get(name, shape[name]) != shape[name]]
        if "mlp_mult" in differing and 0 <= knobs["mlp_mult"] * self.layout.width - self.layout.mlp_width < 1:
            differing.remove("mlp_mult")
        return [f"{name.upper()}={as_variable(knobs[name])} (it has {as_variable(shape[name])})" for name in differing]

    def _assumed(self, known: Knobs) -> Knobs:
        layout = self.layout
        assumed = dict(ASSUMPTIONS[self.recipe])
        if layout.skips == layout.layers // 2:  # A loop would have added skips.
            assumed["num_loops"] = 0
        if layout.gate_window == layout.width:  # The dense gate of the record's forerunners.
            assumed["sparse_attn_gate_scale"] = 1.0
        if not layout.has(*LANES):  # Forerunners that lack them read across documents.
            assumed["doc_mask"] = False
        if self.recipe == "baseline":
            assumed["eval_seq_len"] = known.get("train_seq_len", assumed["train_seq_len"])
        return assumed

    def _cap(self, asked: Knobs) -> Knobs:
        """The record scores with one cap for positive logits and one for negative, but never trains them apart."""
        if not self.layout.has(*CAPS):
            return {}
        caps = [self.layout.tensors[name].item() for name in CAPS]
        found = f"{self.layout.path} has {CAPS[0]} {caps[0]:g} and {CAPS[1]} {caps[1]:g}"
        cap = asked.get("logit_softcap", round(caps[0], 3))  # Averaging a constant blurs its last digits.
        if all(math.isclose(cap, own, abs_tol=1e-3) for own in caps):
            return {"logit_softcap": cap}
        if "logit_softcap" not in asked:
            raise UserError(f"{found}, but train_gpt.py has one cap. Add LOGIT_SOFTCAP={cap:g} to use that for both.")
        self.warnings.append(f"{found}. With LOGIT_SOFTCAP={cap:g} for both, the losses are not its script's.")
        return {}

    def _config(self) -> gpt.Config:
        """As a saved model's, so that a knob which nobody named has its base value and not the recipe's."""
        stored = self.values | {"recipe": self.recipe, "eval_mode": EVAL_MODES[self.recipe]}
        stored["recipe_edition"] = gpt.Config.recipe_edition  # Or it would count as an old file, and export as one.
        try:
            return gpt.Config.from_env({"START_FROM": str(self.layout.path)}, stored)
        except user_errors() as error:
            raise UserError(f"{error} Give the run's own value as NAME=VALUE, or its log with --log.") from None

    def _check_route(self) -> None:
        cfg = self.cfg
        route = gpt.layer_route(cfg, looped=True)
        half = len(route) // 2
        if half != self.layout.skips:
            loop = " ".join(as_words({name: self.values[name] for name in ("num_loops", "loop_start", "loop_end")}))
            raise UserError(
                f"{self.layout.path}: skip_weights has {self.layout.skips} rows, but {cfg.num_layers} layers with "
                f"{loop} need {half}. Give the run's own loop as NAME=VALUE, or its log with --log."
            )
        parallel = [depth for depth, layer in enumerate(route) if 0 < cfg.parallel_start_layer <= layer]
        if parallel and (parallel[0] < half or len(parallel) < len(route) - parallel[0]):
            raise UserError(
                f"PARALLEL_START_LAYER={cfg.parallel_start_layer} is in the loop or in the first half of the layers, "
                "where train_gpt.py and the record treat the lanes differently. Such a model cannot be imported."
            )

    def by_source(self, source: str, caseops: bool) -> list[str]:
        """As NAME=VALUE, less those that change nothing in this model."""
        names = [name for name in self.values if self.sources[name] == source and not gpt.why_inert(self.cfg, name)]
        return as_words({name: self.values[name] for name in names if caseops or name != "fuse_case_tokens"})
