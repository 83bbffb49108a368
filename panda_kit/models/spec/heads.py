"""The specs of heads, which also convert a head's logits to probabilities and scores.

Every method takes logits of shape (..., logits). A score is on the ISUP scale, from 0 to 5.
"""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from panda_kit.isup import BIN_COUNT, convert_gleason_to_grade
from panda_kit.specs import Spec

PATTERNS = (0, 3, 4, 5)  # the classes of a tile: benign, and the three Gleason patterns


class BinnedHeadSpec(Spec, digest_tag="Binned"):
    """The base of heads that give the five ordinal bins: P(grade > k) for k from 0 to 4."""

    def compute_bins(self, logits: np.ndarray) -> np.ndarray:
        """Return the bins' probabilities, of shape (..., 5)."""
        return _compute_sigmoid(logits[..., :BIN_COUNT])

    def compute_score(self, logits: np.ndarray) -> np.ndarray:
        """Return the expected grade, which is the sum of the bins."""
        return self.compute_bins(logits).sum(-1)

    def compute_cancer_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability that the grade is above 0."""
        return self.compute_bins(logits)[..., 0]


class ScalarHeadSpec(Spec, digest_tag="Scalar"):
    """The base of heads whose first output is the score. They give no probabilities."""

    def compute_score(self, logits: np.ndarray) -> np.ndarray:
        """Return the first output, clipped to the ISUP scale."""
        return logits[..., 0].clip(0, BIN_COUNT)

    def compute_cancer_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return NaN for every row."""
        return np.full(logits.shape[:-1], np.nan)


class LinearHeadSpec(Spec, digest_tag="Learned"):
    """The base of heads that are one linear layer.

    Attributes:
        output_count: The number of logits that grading uses.
        gate: The hidden width of a squeeze-and-excite gate before the layer, if any.
        dropout: The dropout probability before the layer.
        auxiliary: The number of further logits, which only the auxiliary training tasks use.
    """

    output_count: ClassVar[int] = BIN_COUNT
    gate: int | None = Field(default=None, gt=0)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    auxiliary: int = Field(default=0, ge=0)


class OrdinalSpec(LinearHeadSpec, BinnedHeadSpec, digest_tag="Ordinal"):
    """An independent logit for each of the five bins."""

    kind: Literal["ordinal"] = "ordinal"


class CoralSpec(LinearHeadSpec, BinnedHeadSpec, digest_tag="Coral"):
    """Bins that share their weights and differ in bias, so they are monotonic (Cao et al. 2019)."""

    kind: Literal["coral"] = "coral"


class ReachedSpec(LinearHeadSpec, BinnedHeadSpec, digest_tag="Reached"):
    """Six logits, for P(grade >= k) with k from 0 to 5. The first always has the target 1."""

    output_count = BIN_COUNT + 1
    kind: Literal["reached"] = "reached"

    def compute_bins(self, logits: np.ndarray) -> np.ndarray:
        """Return the probabilities of the last five logits, of shape (..., 5)."""
        return super().compute_bins(logits[..., 1:])


class ClassesSpec(LinearHeadSpec, BinnedHeadSpec, digest_tag="Classes"):
    """A softmax over the six grades."""

    output_count = BIN_COUNT + 1
    kind: Literal["classes"] = "classes"

    def compute_bins(self, logits: np.ndarray) -> np.ndarray:
        """Return the upper tail of the grades' distribution, of shape (..., 5)."""
        grade_probabilities = _compute_softmax(logits[..., : self.output_count])
        return 1 - grade_probabilities.cumsum(-1)[..., :BIN_COUNT]


class RegressionSpec(LinearHeadSpec, ScalarHeadSpec, digest_tag="Regression"):
    """One output, which is the score.

    Attributes:
        between: The range to which a sigmoid limits the output. None leaves it unbounded.
    """

    output_count = 1
    kind: Literal["regression"] = "regression"
    between: tuple[float, float] | None = None


class TreesSpec(ScalarHeadSpec, digest_tag="Trees"):
    """The sum of `count` full binary trees of depth `depth`, stored as tensors."""

    kind: Literal["trees"] = "trees"
    count: int = Field(default=300, gt=0, le=10_000)
    depth: int = Field(default=4, gt=0, le=10)


class IsupRuleSpec(BinnedHeadSpec, digest_tag="IsupRule"):
    """The ISUP grading rule for needle biopsies, from pattern counts to the five bins.

    A biopsy is cancer if it has more cancer tiles than the expected number of false positives.

    Attributes:
        false_tiles: The expected number of false positive tiles, in addition to `false_share`.
            At 0, the rule depends on the classes' fractions alone, not on the amount of tissue.
        false_share: The expected fraction of false positive tiles on a large biopsy.
        fragment_share: The expected fraction of false positive tiles on a fragment of a few tiles.
        minor_share: The fraction of the cancer at which a pattern counts as the secondary one,
            in addition to half of the expected false positives.
        steepness: The factor on the log ratio in each soft comparison.
    """

    kind: Literal["isup_rule"] = "isup_rule"
    false_tiles: float = Field(default=3.0, ge=0)
    false_share: float = Field(default=0.03, ge=0, lt=0.5)
    fragment_share: float = Field(default=0.15, gt=0, le=0.5)
    minor_share: float = Field(default=0.1, ge=0, lt=0.5)
    steepness: PositiveFloat = 2.5

    @model_validator(mode="after")
    def _validate_false_positives(self) -> Self:
        if not (self.false_tiles or self.false_share):
            raise ValueError("false_share must be above 0 when false_tiles is 0, got 0")
        return self


class PatternHeadSpec(Spec, digest_tag="ByPattern"):
    """The base of heads with four logits: benign, and Gleason patterns 3, 4 and 5."""

    output_count: ClassVar[int] = len(PATTERNS)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the distribution over the four classes, of shape (..., 4)."""
        return _compute_softmax(logits)

    def compute_score(self, logits: np.ndarray) -> np.ndarray:
        """Return the expected grade of a slide that consists of this tile's class alone."""
        grades = [convert_gleason_to_grade(pattern, pattern) for pattern in PATTERNS]
        return (self.compute_probabilities(logits) * np.array(grades, logits.dtype)).sum(-1)

    def compute_cancer_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability that the class is not benign."""
        return 1 - self.compute_probabilities(logits)[..., 0]


class PatternsSpec(PatternHeadSpec, digest_tag="Patterns"):
    """A linear classifier of one tile, after dropout with probability `dropout`."""

    kind: Literal["patterns"] = "patterns"
    dropout: float = Field(default=0.0, ge=0, lt=1)


class DetectorHeadSpec(Spec, digest_tag="Detector"):
    """The base of max-pooling MIL heads: a slide's logit is the maximum of its tiles' logits."""

    output_count: ClassVar[int]


class AnyCancerSpec(DetectorHeadSpec, digest_tag="AnyCancer"):
    """One logit: whether any tile is cancer."""

    output_count = 1
    kind: Literal["any_cancer"] = "any_cancer"

    def compute_cancer_probability(self, logits: np.ndarray) -> np.ndarray:
        """Return the sigmoid of the logit."""
        return _compute_sigmoid(logits[..., 0])

    def compute_score(self, logits: np.ndarray) -> np.ndarray:
        """Return the cancer probability, since this head gives no grade."""
        return self.compute_cancer_probability(logits)


class AnyPatternSpec(PatternHeadSpec, DetectorHeadSpec, digest_tag="AnyPattern"):
    """Four independent logits: whether any tile is benign, or of pattern 3, 4 or 5."""

    kind: Literal["any_pattern"] = "any_pattern"

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return a distribution (..., 4) in which cancer is as probable as its top pattern."""
        pattern_logits = logits[..., 1 : len(PATTERNS)]
        cancer_probability = _compute_sigmoid(pattern_logits.max(-1, keepdims=True))
        log_presence = -np.logaddexp(0, -pattern_logits)
        pattern_probabilities = cancer_probability * _compute_softmax(log_presence)
        return np.concatenate([1 - cancer_probability, pattern_probabilities], -1)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)  # unlike exp, tanh cannot overflow


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


HeadSpec = Annotated[
    OrdinalSpec
    | CoralSpec
    | ReachedSpec
    | ClassesSpec
    | RegressionSpec
    | TreesSpec
    | IsupRuleSpec
    | PatternsSpec
    | AnyCancerSpec
    | AnyPatternSpec,
    Field(discriminator="kind"),
]
