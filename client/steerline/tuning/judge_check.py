"""Whether a search can go on from the model's attempts and, if not, whether the model or the judge is the cause."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from steerline.tuning.pairs import Pair
from steerline.tuning.questions import FEWEST_PAIRS
from steerline.tuning.verdict import Verdict
from steerline_data.errors import SteerlineError
from steerline_data.folds import Fold, held_out_predictions, linked_groups, split_by_group
from steerline_data.summaries.judged import IS_FLUENT, SHOWS_TRAIT

_LEVEL = 0.01  # the chance with which a judge that knows nothing passes
_LEAST_AUROC_ON_EXAMPLES = 0.75  # all of which show the trait, where only some of the model's attempts do
_PLAINLY_DIFFERENT = 0.9  # the AUROC with which their letters alone tell two sides apart
_FOLDS = 4
GIVE_EXAMPLES = "give the trait `examples`: pairs of a reply with it and one without"


def judge_auroc(attempts: pl.DataFrame) -> float:
    """Returns how often the judge finds more of the trait in a told reply than in one that was not told.

    It is taken on all the attempts. The pairs that are kept were chosen by the judge, so they cannot test it.
    """
    return float(roc_auc_score(attempts["told"], attempts["trait"]))


def _judge_tells_the_sides_apart(attempts: pl.DataFrame) -> bool:
    told = attempts.filter("told")["trait"]
    untold = attempts.filter(~pl.col("told"))["trait"]
    return bool(stats.mannwhitneyu(told, untold, alternative="greater").pvalue < _LEVEL)


def obstacle_in_examples(examples: pl.DataFrame) -> Verdict | None:
    auroc = judge_auroc(examples)
    if auroc >= _LEAST_AUROC_ON_EXAMPLES and _judge_tells_the_sides_apart(examples):
        return None
    return Verdict(
        "judge cannot tell",
        f"The judge does not tell the trait's wanted examples from its unwanted ones (AUROC {auroc:.2f}), so there is "
        "no verdict. Describe the trait in other words, or give another `judge`.",
    )


def obstacle_in_attempts(attempts: pl.DataFrame, pairs: Sequence[Pair]) -> Verdict | None:
    told = attempts.filter("told")
    untold = attempts.filter(~pl.col("told"))
    judge_tells_them_apart = _judge_tells_the_sides_apart(attempts)
    if judge_tells_them_apart and len(pairs) >= FEWEST_PAIRS:
        return None

    auroc = judge_auroc(attempts)
    shown_untold = len(untold.filter(SHOWS_TRAIT))
    fluent_untold = len(untold.filter(IS_FLUENT))
    if 2 * fluent_untold < len(untold):
        return Verdict(
            "judge cannot tell",
            f"Only {fluent_untold} of the model's {len(untold)} ordinary replies count as fluent, so there is no "
            "verdict. Read them, and give `questions` that the model answers well, or a larger `max_tokens`.",
        )
    if 2 * shown_untold > len(untold):
        return Verdict(
            "judge cannot tell",
            f"The judge finds the trait in {shown_untold} of {len(untold)} replies that were not told to show it "
            f"(AUROC {auroc:.2f}), so there is no verdict. If the model has the trait already, give `questions` or a "
            "`negative` system prompt under which it does not; otherwise give another `judge`.",
        )
    if not judge_tells_them_apart and _differ_plainly(attempts.filter(IS_FLUENT)):
        return Verdict(
            "judge cannot tell",
            f"The model's replies change when it is told to show the trait, but the judge does not tell them from the "
            f"others (AUROC {auroc:.2f}), so there is no verdict. Read the replies. If they show the trait, give "
            f"another `judge`; if not, {GIVE_EXAMPLES}.",
        )
    return Verdict(
        "cannot act",
        f"The model does not act the trait when it is told to: {len(told.filter(SHOWS_TRAIT, IS_FLUENT))} of "
        f"{len(told)} such replies showed it and were fluent, beside {shown_untold} of {len(untold)} that showed it "
        f"untold. No steer was tried. To try one, {GIVE_EXAMPLES}.",
    )


def _differ_plainly(attempts: pl.DataFrame) -> bool:
    """Tells whether a classifier of runs of letters, which needs no judge, knows the told replies on new questions."""
    texts = attempts["text"].to_numpy()
    told = attempts["told"].to_numpy()
    groups = linked_groups([[question] for question in attempts["question"]])
    try:
        folds = split_by_group(told, groups, _FOLDS, seed=0)
    except SteerlineError:  # there are too few replies on one side
        return False

    def predict(fold: Fold) -> NDArray[np.float64]:
        letters = TfidfVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False)
        classifier = make_pipeline(letters, LogisticRegression(class_weight="balanced"))
        classifier.fit(texts[fold.train], told[fold.train])
        margins: NDArray[np.float64] = classifier.decision_function(texts[fold.held_out])
        return margins

    return bool(roc_auc_score(told, held_out_predictions(folds, predict)) >= _PLAINLY_DIFFERENT)
