"""The names of the files in a run directory. Nothing here imports torch."""

STATE_FILE = "state.json"
LOCK_FILE = ".lock"
BUNDLE_DIRECTORY = "bundle"
CACHE_DIRECTORY = "cache"
STAGES_DIRECTORY = "stages"
WEIGHTS_DIRECTORY = "weights"
TENSORBOARD_DIRECTORY = "tensorboard"

CHECK_FILE = "check.csv"
CURVES_FILE = "curves.png"
METRICS_FILE = "metrics.csv"
OUT_OF_FOLD_FILE = "out-of-fold.csv"
TEST_GRADES_FILE = "test-grades.csv"
RESULT_FILES = (CHECK_FILE, CURVES_FILE, METRICS_FILE, OUT_OF_FOLD_FILE, TEST_GRADES_FILE)
