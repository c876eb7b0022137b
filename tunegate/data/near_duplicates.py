"""Finds prompts that differ only in case, punctuation, a reference number, a greeting or a few words.

Near-duplicates on both sides of a split leak training data into the held-out rows, so they are clustered:

- Each prompt is normalized to its "message": its words without reference numbers, greetings and sign-offs.
- The message becomes a set of word bigrams. Bigrams that many prompts have are boilerplate, and are left out unless the
  prompt has hardly any others.
- Each set gets a MinHash signature of 64 hashes. Locality-sensitive hashing (LSH) with 16 bands finds candidates, and
  two rows are linked if 80% of their hashes agree, which estimates their Jaccard similarity.
- The connected components are the clusters. A very large one is taken for a filled-in template, and is not merged.

This avoids comparing all pairs, at the price of being approximate: a row is compared only with the first row in each of
its LSH buckets, so some similar pairs are missed. The comparison is lexical, and does not find paraphrases.
"""

import json
import re
from collections import Counter
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rensa import RMinHash

from tunegate.records import Record, key, opening, opening_turns, records_of, sample_of, words
from tunegate.store import tables
from tunegate.store.cache import cache_key
from tunegate.store.parallel import map_rows
from tunegate.store.tables import Keys, Mask

_HASHES, _BANDS = 64, 16
_SIMILARITY = 0.8
_TEMPLATE_SHARE, _TEMPLATE_ROWS = 0.05, 10
_FEWEST_PAIRS = 3
_LARGEST_SHARE, _LARGEST_GROUPS = 0.1, (10, 50)
_SAMPLED_ROWS, _ROWS_AT_ONCE = 5000, 8192
_PAIRS = tables.schema(id=pa.int64(), message=pa.int64(), pairs=pa.list_(pa.uint32()))
_ODD = 0x2545F4914F6CDD1D

_DIGIT = re.compile(r"\d")
_REFERENCE = re.compile(
    r"(?ix) (?:\b(?:my|the)\ )? \b(?:ticket|case|ref(?:erence)?|id) (?:\W{1,3}(?:number|no|nr|id|is)\b){0,2}"
    r"      \W{0,3}[a-z]{0,5}-?\d[\w-]*"
    r"| \#\ ?[\w-]{0,20}\d[\w-]* | \b[a-z]{2,5}-\d+\b | \b\w{0,20}?\d{4}\w*"
)
_HELLO = (
    "hi|hello|hey|hiya|howdy|dear|greetings|good (?:morning|afternoon|evening|day)|morning|excuse me|"
    "to whom it may concern|hola|buenos días|buenas tardes|bonjour|bonsoir|salut|hallo|guten tag|ciao|olá|bom dia"
)
_ADDRESSED = "there|team|all|everyone|folks|guys|again|support|customer|service|sir|madam|or"
_GOODBYE = (
    "(?:many )?thanks|thank you|thx|cheers|(?:best |kind |warm )?regards|best wishes|sincerely|"
    "gracias|saludos|merci|cordialement|danke|grazie|obrigad[oa]"
)
_GREETING = re.compile(
    rf"(?i)\A\W*(?:re:|fwd?:|(?:{_HELLO})\b(?:(?: \w+){{1,3}} ?[,!:\n]|(?: (?:{_ADDRESSED})\b)*)|please\b)"
)
_SIGN_OFF = re.compile(
    rf"(?i)\b(?:(?:{_GOODBYE})(?: (?:a lot|so much|very much|in advance|for (?:your|the) help))*"
    r"(?:[,\n]\s*\w+(?: \w+)?)?|please(?: help| advise)?)\W*\Z"
)
_COURTESY_CHARACTERS = 80
Signatures = NDArray[np.uint16]


def message_words(prompt: str) -> list[str]:
    """A prompt's words without reference numbers, greetings and thanks, unless it has nothing else."""
    text = (_REFERENCE.sub(" ", prompt) if _DIGIT.search(prompt) else prompt).strip()
    for _ in range(2):  # as in "Hi! Good morning."
        before = text
        text = _GREETING.sub("", text)
        text = text[:-_COURTESY_CHARACTERS] + _SIGN_OFF.sub("", text[-_COURTESY_CHARACTERS:])
        if text == before:
            break
    return words(text) or words(prompt) or [prompt]


class NearDuplicates(NamedTuple):
    clusters: Keys
    messages: Keys | None
    """A hash of each row's normalized message, which stays the same if a greeting or a reference number changes."""
    are_grouped_by_prompt: bool = False


def near_duplicates(
    records: pa.Table, rows: Mask, cache: Path | None = None, *, merges_templates: bool = False
) -> NearDuplicates:
    """The clusters of these rows. Only conversations that are grouped by their prompts are merged.

    The prompts' word pairs are kept below `cache`, since finding them takes most of the time.
    """
    ids, groups = tables.keys(records, "id"), tables.keys(records, "group")
    sampled = sample_of(ids, rows, _SAMPLED_ROWS)
    sample = list(records_of(records, sampled))
    by_prompt = [key(opening(record)) for record in sample if "messages" in record]
    if not sample or len(by_prompt) < len(sample):
        return NearDuplicates(groups[rows], None)
    folder = cache and cache / cache_key("word pairs")
    known = [tables.read(part) for part in tables.parts(folder)] if folder else []
    missing = rows & ~np.isin(ids, tables.keys(pa.concat_tables(known), "id") if known else [])
    if missing.any():
        batches = map_rows(_pairs_of_rows, records.select(["id", "record"]), missing)
        known.append(tables.read(tables.store(folder, _PAIRS, batches)) if folder else pa.Table.from_batches(batches))
    table = pa.concat_tables(known)
    template = _template_pairs(list(map(_pairs_of, sample)))
    known_ids, first = np.unique(tables.keys(table, "id"), return_index=True)
    places = first[np.searchsorted(known_ids, ids[rows])]
    messages = tables.keys(table, "message")[places]
    if not np.array_equal(by_prompt, groups[sampled]):
        return NearDuplicates(groups[rows], messages)
    signatures = np.empty((len(table), _HASHES), np.uint16)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        chunk = table["pairs"].slice(start, _ROWS_AT_ONCE).combine_chunks()
        signatures[start : start + len(chunk)] = _signatures(chunk, template)
    return NearDuplicates(
        _merged(groups[rows], signatures, places, merges_templates), messages, are_grouped_by_prompt=True
    )


def is_template(sizes: NDArray[np.intp], groups: int) -> Mask:
    """For each cluster size, whether it is so large that the rows are a filled-in template and not duplicates."""
    return sizes > float(np.clip(_LARGEST_SHARE * groups, *_LARGEST_GROUPS))


def _merged(groups: Keys, signatures: Signatures, places: NDArray[np.intp], merges_templates: bool) -> Keys:
    """Each row's group, or one key for all the groups whose prompts are near-duplicates.

    `places` says where each row's signature is. The rows' order has no effect.
    """
    from scipy.sparse import coo_array  # slow to import
    from scipy.sparse.csgraph import connected_components

    distinct, member_of = np.unique(groups, return_inverse=True)
    order = np.lexsort((_band_keys(signatures, 0)[places], member_of))
    links = member_of[order][_similar_rows(signatures, places[order])]
    graph = coo_array((np.ones(links.shape[1], bool), links), shape=(len(distinct),) * 2)
    _, component = connected_components(graph, directed=False)
    _, lowest, sizes = np.unique(component, return_index=True, return_counts=True)
    is_merged = (sizes > 1) & (merges_templates | ~is_template(sizes, len(distinct)))
    # Groups with low keys are held out first, and the minimum of many keys tends to be low. Rehashing it gives a large
    # cluster the same chance of being held out as any other.
    shared = (distinct[lowest] * _ODD) & (2**63 - 1)
    merged: Keys = np.where(is_merged[component], shared[component], distinct)[member_of]
    return merged


def _opening_prompt(record: Record) -> str:
    return " ".join(opening_turns(record)) if "messages" in record else opening(record)


def _word_pairs(prompt: str) -> list[int]:
    """The hashes of a prompt's word bigrams."""
    return list({crc32(f"{one} {other}".encode()) for one, other in pairwise(["", *message_words(prompt), ""])})


def _pairs_of(record: Record) -> list[int]:
    return _word_pairs(_opening_prompt(record))


def _pairs_of_rows(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    pairs = [_pairs_of(json.loads(row["record"])) for row in rows]
    return pa.record_batch(
        [[row["id"] for row in rows], [key(str(sorted(own))) for own in pairs], pairs], schema=_PAIRS
    )


def _template_pairs(sample: list[list[int]]) -> list[int]:
    """The word pairs that many prompts have."""
    counts = Counter(chain.from_iterable(sample))
    return [pair for pair, count in counts.items() if count > max(_TEMPLATE_ROWS, _TEMPLATE_SHARE * len(sample))]


def _signatures(pairs: pa.ListArray, template: list[int]) -> Signatures:
    """Each prompt's MinHash signature, without the boilerplate bigrams unless the prompt has hardly any others."""
    hashes = pairs.flatten().to_numpy()
    owners = np.repeat(np.arange(len(pairs)), pairs.value_lengths())
    is_telling = ~np.isin(hashes, template)
    compared = is_telling | (np.bincount(owners, is_telling) < _FEWEST_PAIRS)[owners]
    offsets = np.searchsorted(owners[compared], np.arange(len(pairs) + 1)).astype(np.uint64)
    found = RMinHash.digest_matrix_from_flat_token_hashes(hashes[compared].astype(np.uint64), offsets, _HASHES, 0)
    return np.array(found.to_rows(), np.uint32).astype(np.uint16)


def _band_keys(signatures: Signatures, band: int) -> NDArray[np.uint64]:
    return signatures.view(np.uint64)[:, band]  # four hashes of 16 bits


def _similar_rows(signatures: Signatures, places: NDArray[np.intp]) -> NDArray[np.intp]:
    """The pairs of similar rows, as two arrays of indexes into `places`.

    In each band, a row is compared only with the first row of its LSH bucket.
    """
    links = [np.empty((2, 0), np.intp)]
    for band in range(_BANDS):
        _, first, bucket = np.unique(_band_keys(signatures, band)[places], return_index=True, return_inverse=True)
        later = np.flatnonzero(first[bucket] != np.arange(len(places)))
        for rows in np.array_split(later, len(later) // _ROWS_AT_ONCE + 1):
            others = first[bucket[rows]]
            is_similar = (signatures[places[rows]] == signatures[places[others]]).sum(axis=1) >= _SIMILARITY * _HASHES
            links.append(np.stack([rows, others])[:, is_similar])
    return np.concatenate(links, axis=1)
