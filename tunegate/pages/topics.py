"""Groups the requests that are out of scope by their words. Naming a group makes its requests corrections."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.feature_extraction.text import TfidfVectorizer
from starlette.responses import Response

from tunegate.errors import InputError
from tunegate.pages.review import correct, queue_of, recent, undo
from tunegate.pages.visit import Visit
from tunegate.serving.labelling import served_answers

_MOST_REQUESTS, _MOST_GROUPS, _FEWEST_MEMBERS, _CHARACTERS = 600, 20, 3, 300
_FARTHEST = 0.88
"""The mean cosine distance up to which two groups are one. Above it they mix topics, and below it they split one."""


def show(visit: Visit) -> Response:
    queue, answers = queue_of(visit.pipeline), served_answers(visit.pipeline)
    requests = queue.requests("out_of_scope", _MOST_REQUESTS) if queue else []
    texts = [each.said(_CHARACTERS) for each in requests]
    groups = [{requests[at].id: texts[at] for at in members} for members in grouped(texts)[:_MOST_GROUPS]]
    return visit.render(
        groups=groups,
        others=len(requests) - sum(map(len, groups)),
        labels=answers.labels,
        recent=recent(queue, answers, 3),
    )


def act(visit: Visit) -> Response:
    if "undo" in visit.form:
        undo(visit)
        return visit.done()
    answers, name = served_answers(visit.pipeline), visit.field("name").strip()
    if not (answers.labels and name and visit.form.get("id")):
        raise InputError("Give the topic a name, and leave at least one of its messages ticked.")
    text = answers.correction(answers.entered({"answer": [name]})).text
    return visit.done(last=correct(visit.pipeline, visit.form["id"], text))


def grouped(texts: Sequence[str]) -> list[list[int]]:
    """The indexes of each group's texts, the most typical first. The largest group comes first."""
    if len(texts) < _FEWEST_MEMBERS or not any(text.strip() for text in texts):
        return []
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True).fit_transform(texts)
    similarities = (vectors @ vectors.T).toarray()
    tree = linkage(squareform((1 - similarities).clip(0), checks=False), "average")
    numbers = fcluster(tree, _FARTHEST, "distance")
    groups = [
        members for number in np.unique(numbers) if len(members := np.flatnonzero(numbers == number)) >= _FEWEST_MEMBERS
    ]
    typical_first = (
        own[np.argsort(-similarities[np.ix_(own, own)].sum(axis=1), kind="stable")].tolist() for own in groups
    )
    return sorted(typical_first, key=len, reverse=True)
