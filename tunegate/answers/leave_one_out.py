"""Models of labels that leave each row out of its own score, so they can judge a row that a version has memorised.

They are the nearest centroid, naive Bayes, ridge regression and a blend of them, and fit in linear time. They read the
prompts' character n-grams, and their embeddings if there is an encoder.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHARACTERS = 2000
_FEATURES = 2**18
_SMOOTHING = 6
_OTHER_CLASSES = 10
_BLENDED_ROWS = 20_000
_COMPONENTS, _RIDGE = 512, 0.5
Vectors = Any
"""A sparse matrix with a row of unit length for each text."""
Similarities = NDArray[np.float32]
Embeddings = NDArray[np.float32]


def vectorize(texts: Iterable[str]) -> Vectors:
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    tfidf = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True, max_features=_FEATURES, dtype=np.float32
    )
    return tfidf.fit_transform(text[:_CHARACTERS] for text in texts)


def joined(vectors: Vectors, embeddings: Embeddings | None) -> Vectors:
    """Both kinds of feature, with equal weight."""
    from scipy.sparse import hstack

    return vectors if embeddings is None else hstack([vectors, _centred(embeddings)], "csr") * np.float32(0.5**0.5)


def centroid_similarities(vectors: Vectors, classes: NDArray[np.intp], count: int) -> Similarities:
    """The cosine between each row and each class's centroid, which is taken without that row.

    A row of the class -1 is scored, and has no part in any centroid.
    """
    members = np.flatnonzero(classes >= 0)
    own = (members, classes[members])
    sums = _class_sums(vectors, classes, count)
    products = (vectors @ sums.T).toarray()
    squares = np.tile(np.ravel(sums.multiply(sums).sum(axis=1)), (len(classes), 1))
    own_squares = np.ravel(vectors.multiply(vectors).sum(axis=1))[members]
    squares[own] += own_squares - 2 * products[own]
    products[own] -= own_squares
    cosines: Similarities = products / np.sqrt(np.maximum(squares, 1e-3))
    return cosines


def label_probabilities(texts: Sequence[str], classes: NDArray[np.intp], embeddings: Embeddings | None) -> Similarities:
    """The probability of each label for each prompt, of shape (rows, labels).

    `texts` are the prompts and then the labels' names, each of which counts as one more training row of its label.
    """
    from scipy.sparse import csr_array
    from scipy.special import softmax
    from sklearn.preprocessing import normalize

    rows, count = len(classes), len(texts) - len(classes)
    vectors = vectorize(texts)
    members = np.append(classes, np.arange(count))
    present = vectors.sign()
    centroids = centroid_similarities(vectors, members, count)
    # A row's similarities to all the labels show its wider topic, even if it shares no word with its own label's rows.
    topics = centroid_similarities(csr_array(normalize(centroids - centroids.mean(axis=0))), members, count)
    in_name = (present @ vectors[rows:].power(2).T).toarray()
    features = [centroids, topics, in_name, _naive_bayes(present, members, count)]
    if embeddings is not None:
        features.append(centroid_similarities(csr_array(_centred(embeddings)), members, count))
        features.append(_ridge(_centred(embeddings), members[:, None] == np.arange(count)))
    logits = _blend(np.stack(features, axis=-1)[:rows], classes)
    sizes = np.bincount(classes)[classes]
    logits[np.arange(rows), classes] += np.log(np.maximum(sizes - 1, 0.01) / sizes)  # no other row may have its label
    probabilities: Similarities = softmax(logits, axis=1)
    return probabilities


def membership_probabilities(
    texts: Sequence[str], targets: NDArray[np.bool_], embeddings: Embeddings | None
) -> Similarities:
    """The same for sets of labels: the probability that each row has each label. `targets` says which it is given."""
    from scipy.special import expit
    from sklearn.linear_model import LogisticRegression
    from sklearn.utils.extmath import randomized_svd

    vectors = vectorize(texts)
    left, values, _ = randomized_svd(vectors, min(_COMPONENTS, *vectors.shape), n_iter=2, random_state=0)
    dense = [left * values] if embeddings is None else [left * values, _centred(embeddings)]
    scores = _ridge(np.hstack(dense), np.vstack([targets, np.eye(targets.shape[1], dtype=bool)]))[: len(targets)]
    line = LogisticRegression(C=100).fit(scores[:_BLENDED_ROWS].reshape(-1, 1), targets[:_BLENDED_ROWS].ravel())
    probabilities: Similarities = expit(scores * line.coef_.item() + line.intercept_.item())
    return probabilities


def _centred(embeddings: Embeddings) -> Embeddings:
    from sklearn.preprocessing import normalize

    centred: Embeddings = normalize(embeddings - embeddings.mean(axis=0))
    return centred


def _ridge(features: Embeddings, targets: NDArray[np.bool_]) -> Similarities:
    """Ridge regression's leave-one-out predictions, which follow in closed form from each row's leverage."""
    features = np.column_stack([features, np.ones(len(features))])
    solved = np.linalg.solve(features.T @ features + _RIDGE * np.eye(features.shape[1]), features.T)
    leverage = np.einsum("ij,ji->i", features, solved)[:, None]
    return np.asarray((features @ (solved @ targets) - leverage * targets) / (1 - leverage), np.float32)


def _naive_bayes(present: Vectors, classes: NDArray[np.intp], count: int) -> Similarities:
    """Leave-one-out naive Bayes scores, of shape (rows, classes).

    Each is the log-likelihood ratio of a row's n-grams in the class against all rows, divided by the square root of the
    number of n-grams.
    """
    counts = _class_sums(present, classes, count)
    own = (np.arange(len(classes)), classes)
    priors = _SMOOTHING * (np.ravel(present.sum(axis=0)) - 0.5) / len(classes)

    def evidence(left_out: int) -> Similarities:
        weights = counts.copy()
        weights.data = np.log1p((counts.data - left_out) / priors[counts.indices])
        found: Similarities = (present @ weights.T).toarray()
        return found

    totals = evidence(0)
    sizes = np.tile(np.bincount(classes, minlength=count), (len(classes), 1))
    totals[own], sizes[own] = evidence(1)[own], sizes[own] - 1
    lengths = np.maximum(np.ravel(present.sum(axis=1)), 1)[:, None]
    return np.asarray((totals - lengths * np.log1p(sizes / _SMOOTHING)) / np.sqrt(lengths), np.float32)


def _blend(features: Similarities, classes: NDArray[np.intp]) -> Similarities:
    """Logits of shape (rows, classes), by a regression that tells a row's own class from others drawn at random."""
    from sklearn.linear_model import LogisticRegression

    features = (features - features.mean(axis=(0, 1))) / np.maximum(features.std(axis=(0, 1)), 1e-6)
    rows = np.arange(min(len(classes), _BLENDED_ROWS))
    count = features.shape[1]
    repeated = np.repeat(rows, _OTHER_CLASSES)
    others = (classes[repeated] + np.random.default_rng(0).integers(1, count, len(repeated))) % count
    pairs = np.concatenate([features[rows, classes[rows]], features[repeated, others]])
    logits: Similarities = features @ LogisticRegression().fit(pairs, np.arange(len(pairs)) < len(rows)).coef_[0]
    return logits


def _class_sums(vectors: Vectors, classes: NDArray[np.intp], count: int) -> Vectors:
    from scipy.sparse import csr_array

    members = np.flatnonzero(classes >= 0)
    ones = np.ones(len(members), np.float32)
    return csr_array((ones, (classes[members], members)), shape=(count, len(classes))) @ vectors
