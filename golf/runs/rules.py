"""The challenge's limits, and the bar that a new record must clear."""

ARTIFACT_BYTES = 16_000_000
TRAIN_SECONDS = 600
EVAL_SECONDS = 600
GPUS = 8
GPU_NAME = "H100"
SEEDS = 3

VAL_BYTES = 151_080_891
# Tokenizers normalise text and most scripts drop a short tail. The smallest known counting bug adds 4%.
VAL_BYTES_TOLERANCE = 0.001

BAR_NATS = 0.005
BAR_P = 0.01

# The leaderboard's top entry in openai/parameter-golf, as its submission.json gives it: a mean of three seeds.
TOP_NAME = "pull request 2135"
TOP_BPB = 1.05650768
TOP_STD = 0.00035573

RECORD_TRACK = "10min_16mb"
NON_RECORD_TRACK = "non_record_16mb"


def same_text(counted_bytes: float, true_bytes: float = VAL_BYTES) -> bool:
    """Whether two byte counts can be those of one validation text."""
    return abs(counted_bytes - true_bytes) <= VAL_BYTES_TOLERANCE * true_bytes
