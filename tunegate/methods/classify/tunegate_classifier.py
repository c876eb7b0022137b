"""How a classifier answers: its encoder, its n-grams, its head, and how familiar it finds a text.

tunegate scores and serves a version with this module. A copy is also stored with each version for MLflow, and runs
where tunegate is not installed, so it imports nothing from tunegate. Versions that one process loads share the first
copy, so it must go on reading the files of every release.
"""

import hashlib
import json
import math
import time
import unicodedata
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save
from scipy import sparse
from scipy.special import expit, log_softmax, logit
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]
Floats = NDArray[np.float32]
Sparse = Any
ENCODER, HEAD, SCOPE = "encoder.json", "head.safetensors", "scope.safetensors"
PROBE = "Is this the encoder that the head was fitted on?"
BUCKETS = 2**20
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: a character is a word
_HASHING: Json = {"n_features": BUCKETS // 2, "norm": None, "alternate_sign": False, "dtype": np.float32}
_VECTORIZERS = (
    HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), **_HASHING),
    HashingVectorizer(token_pattern=rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+", ngram_range=(1, 2), **_HASHING),
)
_ENCODER_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.py"]
_LONGEST_WINDOW, _PASS_TOKENS, _PADDED_TOKENS, _TEXTS_AT_ONCE = 2048, 2048, 48, 2048


def text_of(messages: Sequence[Any]) -> str:
    """What a classifier reads of the messages before an answer: all but the system prompt."""
    return "\n".join(each["content"] for each in messages if each["role"] not in ("system", "developer"))


def label_hashes(labels: Sequence[str]) -> NDArray[np.int64]:
    return np.frombuffer(b"".join(hashlib.sha256(label.encode()).digest()[:8] for label in labels), "<i8").copy()


def count_ngrams(texts: Sequence[str]) -> Sparse:
    """Hashed counts, of shape (texts, BUCKETS). One half has character 3- and 4-grams, the other words and bigrams."""
    composed = [unicodedata.normalize("NFKC", text) for text in texts]
    return sparse.hstack([vectorizer.transform(composed) for vectorizer in _VECTORIZERS], "csr")


class Encoder:
    """A sentence-transformers model, or a plain encoder under mean pooling.

    A text that is longer than the model reads is split into windows, whose embeddings are averaged.
    """

    def __init__(self, description: Json, adapter: Path | None = None, device: str | None = None) -> None:
        """`description` is what a version has in ENCODER. Without a `device`, a GPU is taken if there is one."""
        from huggingface_hub import snapshot_download
        from sentence_transformers import SentenceTransformer

        folder, trusts = description["id"], description["trust_remote_code"]
        if not Path(folder).is_absolute():
            folder = snapshot_download(folder, revision=description["revision"], allow_patterns=_ENCODER_FILES)
        self.model: Any = SentenceTransformer(
            folder,
            device=device,
            trust_remote_code=trusts,
            local_files_only=not trusts,
            model_kwargs={"dtype": "float32", "use_safetensors": True},
        ).eval()
        self._prefix = description["prefix"]
        if adapter and (adapter / "adapter_config.json").exists():
            from peft import PeftModel

            layers: Any = self.model.transformers_model
            PeftModel.from_pretrained(layers, adapter).merge_and_unload()

    def embed(self, texts: Sequence[str]) -> Floats:
        """Unit vectors, of shape (texts, width)."""
        import torch

        with torch.inference_mode():
            parts = [self(texts[at : at + _TEXTS_AT_ONCE]).cpu() for at in range(0, len(texts), _TEXTS_AT_ONCE)]
        return torch.cat(parts).numpy()

    def __call__(self, texts: Sequence[str]) -> "Tensor":
        """The same as a tensor, with gradients."""
        import torch
        from torch.nn.functional import normalize as unit

        if self.model.transformers_model is None:  # static embeddings, which read any length
            return unit(self.model.encode(list(texts), prompt=self._prefix, convert_to_tensor=True))
        tokenizer, device = self.model.tokenizer, self.model.device
        opening, windows = self._windows(texts)
        windows.sort(key=lambda window: len(window[1]))
        pooled = []
        for batch in _passes([ids for _, ids in windows]):
            lengths = torch.tensor(list(map(len, batch)), device=device)[:, None]
            padded = [ids + [tokenizer.pad_token_id or 0] * (len(batch[-1]) - len(ids)) for ids in batch]
            inputs = {
                "input_ids": torch.tensor(padded, device=device),
                "attention_mask": (torch.arange(len(batch[-1]), device=device) < lengths).long(),
                "prompt_length": opening if self._prefix else None,
            }
            given = {name: value for name, value in inputs.items() if value is not None}
            pooled.append(lengths * unit(self.model(given)["sentence_embedding"].float()))
        owners = torch.tensor([owner for owner, _ in windows], device=device)
        return unit(pooled[0].new_zeros(len(texts), pooled[0].shape[1]).index_add(0, owners, torch.cat(pooled)))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        tokenizer, is_static = self.model.tokenizer, self.model.transformers_model is None
        encoded = tokenizer.encode_batch(texts) if is_static else tokenizer(texts, verbose=False)["input_ids"]
        return list(map(len, encoded))

    def _windows(self, texts: Sequence[str]) -> tuple[int, list[tuple[int, list[int]]]]:
        """The number of tokens before a text's own, and each window with the index of its text.

        Every window has the special tokens and the prefix.
        """
        tokenizer = self.model.tokenizer
        closing = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][::-1].index(0)
        opening = len(tokenizer(self._prefix.rstrip())["input_ids"]) - closing
        room = min(self.model.max_seq_length, _LONGEST_WINDOW) - opening - closing
        windows = []
        for owner, ids in enumerate(tokenizer([self._prefix + text for text in texts], verbose=False)["input_ids"]):
            end = len(ids) - closing
            cuts = np.linspace(opening, end, 1 + max(1, math.ceil((end - opening) / room))).astype(int)
            windows += [(owner, ids[:opening] + ids[a:b] + ids[end:] or [0]) for a, b in pairwise(cuts)]
        return opening, windows


def _passes(windows: list[list[int]]) -> Iterator[list[list[int]]]:
    """Batches of windows, which are sorted by length. A batch ends before it gets large, or needs much padding."""
    batch, tokens = list[list[int]](), 0
    for ids in windows:
        padded = len(ids) * len(batch)
        if batch and (padded + len(ids) > _PASS_TOKENS or padded - tokens > _PADDED_TOKENS):
            yield batch
            batch, tokens = [], 0
        batch.append(ids)
        tokens += len(ids)
    yield batch


@dataclass(frozen=True)
class Tensors:
    """Arrays that are stored as one safetensors file."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**load_file(path))

    def write(self, path: Path) -> None:
        path.write_bytes(save({name: np.ascontiguousarray(array) for name, array in vars(self).items()}))


@dataclass(frozen=True)
class Scope(Tensors):
    """What the training rows are like: the n-grams that they use, and each label's centroid.

    Without an encoder, embeddings have a width of 0.
    """

    buckets: NDArray[np.int32]
    """The known n-grams, sorted."""
    idf: Floats
    """One for each of them, and a last one for all others."""
    ngram_centroids: Floats
    """Of shape (known n-grams, centroids)."""
    embedding_centroids: Floats
    """Of shape (width, centroids)."""
    usual: Floats
    """The familiarity of some training rows, each to centroids that were taken without it."""

    def tfidf(self, counts: Sparse) -> Sparse:
        """Of shape (texts, known n-grams). The unknown n-grams count towards a row's length, and so shorten it."""
        columns = np.searchsorted(self.buckets, counts.indices)
        is_known = np.append(self.buckets, -1)[columns] == counts.indices
        weights = (1 + np.log(counts.data)) * self.idf[np.where(is_known, columns, -1)]
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        halves = 2 * rows + (counts.indices >= BUCKETS // 2)  # characters and words weigh the same
        weights /= np.sqrt(2 * np.bincount(halves, weights**2))[halves]
        known = weights[is_known], (rows[is_known], columns[is_known])
        return sparse.csr_array(known, shape=(counts.shape[0], len(self.buckets)))

    def familiarity(self, tfidf: Sparse, embeddings: Floats) -> Floats:
        """The cosine to the nearest centroid, added up over the two kinds of feature.

        Most of the mean over all centroids is taken off, since a vague message is fairly near to every one.
        """
        cosines = tfidf @ self.ngram_centroids + embeddings @ self.embedding_centroids
        found: Floats = cosines.max(axis=1) - 0.75 * cosines.mean(axis=1)
        return found

    def lexical_familiarity(self, texts: Sequence[str]) -> Floats:
        """For a scope that was fitted without an encoder."""
        return self.familiarity(self.tfidf(count_ngrams(texts)), np.empty((len(texts), 0), np.float32))


@dataclass(frozen=True)
class Head(Tensors):
    """A linear model, with a column for each label."""

    labels: NDArray[np.int64]
    """The hash of each column's label. The labels' text is stored apart, where erasure can remove one."""
    mean: Floats
    """Of the training rows' embeddings. Some encoders put all texts close together, so it is taken off."""
    embedding_weights: Floats
    ngram_weights: Floats
    bias: Floats
    steadying: Floats
    """One factor, which gives the logits the temperature at which the gate compares versions' losses."""
    probe: Floats
    """The embedding of PROBE."""

    def of_labels(self, labels: Sequence[str]) -> Self:
        places = {own: at for at, own in enumerate(self.labels.tolist())}
        kept = [places[own] for own in label_hashes(labels).tolist()]
        by_label = ("labels", "embedding_weights", "ngram_weights", "bias")
        return replace(self, **{name: getattr(self, name).take(kept, axis=-1) for name in by_label})

    def logits(self, tfidf: Sparse, embeddings: Floats) -> Floats:
        found: Floats = centred(embeddings, self.mean) @ self.embedding_weights + tfidf @ self.ngram_weights + self.bias
        return found


def centred(embeddings: Floats, mean: Floats) -> Floats:
    return normalize(embeddings - mean) if len(mean) else embeddings


class Prediction(NamedTuple):
    answer: str
    """A label, or a set of them as a sorted JSON list."""
    log_probability: float
    """Of the whole answer."""
    familiarity: float
    logits: Floats


@dataclass(frozen=True)
class Classifier:
    labels: Sequence[str]
    """Sorted."""
    are_sets: bool
    scope: Scope
    head: Head

    @classmethod
    def read(cls, folder: Path, labels: Sequence[str], *, are_sets: bool) -> Self:
        return cls(labels, are_sets, Scope.read(folder / SCOPE), Head.read(folder / HEAD).of_labels(labels))

    def require_own(self, encoder: Encoder) -> None:
        [probe] = encoder.embed([PROBE])
        if probe.shape != self.head.probe.shape or np.linalg.norm(probe - self.head.probe) > 0.01:
            raise ValueError("The encoder has changed since this version was trained on it. Restore it.")

    def classify(self, texts: Sequence[str], embeddings: Floats) -> list[Prediction]:
        tfidf = self.scope.tfidf(count_ngrams(texts))
        pairs = zip(self.head.logits(tfidf, embeddings), self.scope.familiarity(tfidf, embeddings), strict=True)
        return [Prediction(*self._choice(logits), float(familiarity), logits) for logits, familiarity in pairs]

    def _choice(self, logits: Floats) -> tuple[str, float]:
        if not self.are_sets:
            return self.labels[int(logits.argmax())], float(log_softmax(logits).max())
        members = [self.labels[at] for at in np.flatnonzero(logits > 0).tolist()]
        return json.dumps(members, ensure_ascii=False), -float(np.logaddexp(0, -np.abs(logits)).sum())


def _load_pyfunc(path: str) -> "Model":
    return Model(Path(path))


class Model:
    """A version by itself. `encoder` is where its encoder is now, if that has moved."""

    def __init__(self, folder: Path, encoder: str | None = None) -> None:
        are_sets = (folder / "label_sets.json").exists()
        stored = json.loads((folder / ("label_sets.json" if are_sets else "labels.json")).read_bytes())
        self._calibration = stored["calibration"]
        self.classifier = Classifier.read(folder, stored["answers"], are_sets=are_sets)
        description = json.loads((folder / ENCODER).read_bytes())
        self.encoder = Encoder(description | {"id": encoder or description["id"]}, folder)
        self.classifier.require_own(self.encoder)

    def classify(self, texts: Sequence[str]) -> list[Prediction]:
        return self.classifier.classify(texts, self.encoder.embed(texts))

    def predict(self, request: Any, params: Json | None = None) -> Any:
        """A text gives {"answer", "confidence", "out_of_scope"}, and an OpenAI chat request a chat completion.

        Several may come as a list, or as the rows of a data frame.
        """
        request = request.to_dict("records") if hasattr(request, "to_dict") else request
        request = request.tolist() if hasattr(request, "tolist") else request
        requests = request if isinstance(request, list) else [request]
        predictions = self.classify(list(map(_text_in, requests))) if requests else []
        replies = list(map(self._reply, requests, predictions))
        return replies if isinstance(request, list) else replies[0]

    def _reply(self, request: Any, prediction: Prediction) -> Json:
        line, scope = self._calibration, self._calibration["scope"]
        novelty = max(0, scope["median"] - prediction.familiarity) / (scope["median"] - scope["threshold"])
        odds = logit(np.clip(math.exp(prediction.log_probability), 1e-6, 1 - 1e-6))
        chance = float(expit(line["slope"] * odds + line["intercept"] - line["novelty_weight"] * novelty**2))
        judgement = {"confidence": chance / 2 if novelty > 1 else chance, "out_of_scope": bool(novelty > 1)}
        if not (isinstance(request, dict) and "messages" in request):
            return {"answer": prediction.answer} | judgement
        choice = {"index": 0, "message": {"role": "assistant", "content": prediction.answer}, "finish_reason": "stop"}
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": "chat.completion", "created": int(time.time())}
        return head | {"choices": [choice]} | judgement


def _text_in(request: Any) -> str:
    text = request
    if isinstance(request, dict) and "messages" in request:
        try:
            text = text_of([each | {"content": _joined(each["content"])} for each in request["messages"]])
        except (KeyError, TypeError):
            text = None
    elif isinstance(request, dict) and len(request) == 1:
        [text] = request.values()
    if not isinstance(text, str) or not text.strip():
        raise ValueError('Send texts, one column of texts, or {"messages": [{"role": "user", "content": "…"}]}')
    return text


def _joined(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
