"""A sequence classifier that says whether a text entails a hypothesis."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PretrainedConfig

from steerline_data.errors import SteerlineError
from steerline_server.engines.checkpoint.errors import loading
from steerline_server.engines.checkpoint.model_files import find_files

_LONGEST_INPUT = 512  # tokens. Entailment models are trained on no more, whatever their tokenizers allow.
_BATCH_TOKENS = 2048  # with padding
_WHAT_LOADS = "it must be a sequence classifier with safetensors weights and no code of its own"


class _Piece(NamedTuple):
    """A text, or a part of a long one, together with its hypothesis."""

    text: int  # the text's place in the call
    tokens: int  # how many of the text's it has
    inputs: dict[str, list[int]]  # the model's, by name


class Classifier:
    """The model of a hub name or a folder, in float32 on the CPU, since the engine has taken any GPU's memory."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        with loading(model, _WHAT_LOADS):
            files = find_files(model, revision, trust_remote_code=False)
            # With `split_special_tokens`, a "[SEP]" in a text stays text.
            self._tokenizer = AutoTokenizer.from_pretrained(
                files.name, revision=files.commit, trust_remote_code=False, split_special_tokens=True
            )
            self._model, loaded = AutoModelForSequenceClassification.from_pretrained(
                files.name,
                revision=files.commit,
                trust_remote_code=False,
                use_safetensors=True,
                dtype=torch.float32,
                output_loading_info=True,
            )
        if loaded["missing_keys"]:  # which transformers has filled with random numbers
            raise SteerlineError(f"{model!r} has no weights for {min(loaded['missing_keys'])}; {_WHAT_LOADS}")
        self.name = files.name
        self.revision = files.revision
        self._entailment = _entailment_label(model, self._model.config)
        self._longest_input = min(self._tokenizer.model_max_length, _LONGEST_INPUT)

    def probs(
        self, texts: Sequence[str], hypotheses: Sequence[str], between_batches: Callable[[], None]
    ) -> list[float]:
        """Returns the probability that each text entails its hypothesis.

        A text that does not fit is read in pieces, and gets the mean over them, weighted by their tokens.
        """
        pieces = []
        for place, (text, hypothesis) in enumerate(zip(texts, hypotheses, strict=True)):
            pieces += self._pieces(place, text, hypothesis)
        pieces.sort(key=_length, reverse=True)  # so that a batch has little padding
        piece_probs: list[float] = []
        while len(piece_probs) < len(pieces):
            between_batches()
            first = len(piece_probs)
            size = _BATCH_TOKENS // _length(pieces[first])
            piece_probs += self._run(pieces[first : first + size])
        places = [piece.text for piece in pieces]
        weights = np.array([max(piece.tokens, 1) for piece in pieces])  # [pieces]. An empty text has one piece.
        means = np.bincount(places, weights * piece_probs) / np.bincount(places, weights)  # [texts]
        return [float(mean) for mean in means]

    def _pieces(self, place: int, text: str, hypothesis: str) -> list[_Piece]:
        hypothesis_tokens = len(self._tokenizer.tokenize(hypothesis))
        if hypothesis_tokens > self._longest_input // 2:
            raise SteerlineError(
                f"the judging model takes a trait of about {self._longest_input // 2} tokens at most, and this one has "
                f"{hypothesis_tokens}; describe it in one sentence, or choose another judge"
            )
        encoded = self._tokenizer(
            [text],
            [hypothesis],
            truncation="only_first",
            max_length=self._longest_input,
            return_overflowing_tokens=True,
        )
        pieces = []
        for index in range(len(encoded["input_ids"])):
            inputs = {name: encoded[name][index] for name in self._tokenizer.model_input_names}
            pieces.append(_Piece(place, encoded.sequence_ids(index).count(0), inputs))
        return pieces

    @torch.inference_mode()
    def _run(self, pieces: Sequence[_Piece]) -> list[float]:
        batch = self._tokenizer.pad([piece.inputs for piece in pieces], return_tensors="pt")
        logits = self._model(**batch).logits  # [pieces, labels]
        if not logits.isfinite().all():
            raise SteerlineError(f"the judging model {self.name!r} gave NaN or infinity; its weights may be damaged")
        probs: list[float] = logits.softmax(dim=-1)[:, self._entailment].tolist()
        return probs


def _length(piece: _Piece) -> int:
    return len(piece.inputs["input_ids"])


def _entailment_label(model: str, config: PretrainedConfig) -> int:
    labels = config.id2label or {}
    for label, name in labels.items():
        if name.lower() == "entailment":
            return int(label)
    raise SteerlineError(f"{model!r} has no label 'entailment', but {', '.join(labels.values()):.100}")
