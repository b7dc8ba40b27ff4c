"""Finding the prompts that are near copies of each other, so that cross-validation keeps them in one fold.

"Snow is hot" looks most like "Snow is cold". With one of them among the training rows, the other falls on its twin's
side, and a good direction scores far below chance. The labels play no part here, so they cannot leak into a score.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from steerline_data.prompt import Prompt

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_DISTANCES_MIB = 64  # held at once, between sparse rows


def near_copies_by_text(prompts: Sequence[Prompt]) -> NDArray[np.int64]:
    """Returns a group for each prompt, by the runs of three characters that it shares with the others."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [" ".join([*prompt.texts, *map(str, prompt.token_ids)]) for prompt in prompts]
    padded = [f"[{text}]" for text in texts]  # so that even the shortest has a run
    distinct, text_of_prompt = np.unique(np.array(padded, object), return_inverse=True)
    runs = TfidfVectorizer(analyzer="char", ngram_range=(3, 3)).fit_transform(distinct)
    return _mutually_nearest(runs)[text_of_prompt]


def near_copies_by_state(states: "NDArray[np.float32] | csr_matrix") -> NDArray[np.int64]:
    """Returns a group for each prompt, from `states` [prompts, hidden], or from their sparse features."""
    if isinstance(states, np.ndarray):
        distinct, state_of_prompt = np.unique(states, axis=0, return_inverse=True)
    else:
        _, first_copies, state_of_prompt = np.unique(state_hashes(states), return_index=True, return_inverse=True)
        distinct = states[first_copies]
    return _mutually_nearest(distinct)[state_of_prompt]


def state_hashes(states: "NDArray[np.float32] | csr_matrix") -> list[str]:
    """Returns a hash of each row, by which exact copies are known."""
    if isinstance(states, np.ndarray):
        return [hashlib.sha256(state.data).hexdigest() for state in states]
    return [hashlib.sha256(state.indices.tobytes() + state.data.tobytes()).hexdigest() for state in states]


def _mutually_nearest(features: "NDArray[np.float32] | csr_matrix") -> NDArray[np.int64]:
    """Returns a group for each row of `features`. Two rows that are each other's nearest share one.

    The rows must be distinct, since an exact copy would be nearer than the near one.
    """
    from sklearn import config_context
    from sklearn.neighbors import NearestNeighbors

    rows = np.arange(features.shape[0])
    if len(rows) == 1:
        return rows
    neighbours = NearestNeighbors(n_neighbors=1).fit(features)
    with config_context(working_memory=_DISTANCES_MIB):
        nearest = neighbours.kneighbors(return_distance=False).ravel()  # [rows]: the nearest row other than itself
    is_mutual = nearest[nearest] == rows
    return np.where(is_mutual, np.minimum(rows, nearest), rows)
