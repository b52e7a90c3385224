"""Zero-shot accuracy and retrieval recall from embeddings, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

_SIMILARITIES_AT_ONCE = 2**24


def places_of_answers(queries: Tensor, candidates: Tensor, answers: list[list[int]]) -> Tensor:
    """For each query, how many wrong candidates score at least as high as its best right one.

    Ties and NaNs count against the model, so that a collapsed one does not look perfect.
    """
    places = [torch.zeros(0, dtype=torch.long, device=queries.device)]
    for rows in _blocks(len(queries), len(candidates)):
        similarity = queries[rows] @ candidates.T
        right = torch.zeros(similarity.shape, dtype=torch.bool)
        for row, columns in enumerate(answers[rows]):
            right[row, columns] = True
        right = right.to(similarity.device)
        best = similarity.masked_fill(~right, -torch.inf).amax(dim=1, keepdim=True)
        place = (~(similarity < best) & ~right).sum(dim=1)
        places.append(place.masked_fill(best[:, 0].isnan(), torch.iinfo(torch.long).max))
    return torch.cat(places)


def retrieval_places(
    queries: Tensor, query_keys: list[int], targets: Tensor, target_keys: list[int], asked: list[int]
) -> Tensor:
    """`places_of_answers` for the samples `asked`, where row i of everything is sample i.

    Targets with equal keys are one candidate. It is right for a query if any sample pairs the two.
    """
    first_row: dict[int, int] = {}
    for row, key in enumerate(target_keys):
        first_row.setdefault(key, row)
    column = {key: number for number, key in enumerate(first_row)}
    paired = defaultdict(set)
    for query_key, target_key in zip(query_keys, target_keys, strict=True):
        paired[query_key].add(column[target_key])
    answers = {key: sorted(columns) for key, columns in paired.items()}
    return places_of_answers(
        queries[asked], targets[list(first_row.values())], [answers[query_keys[row]] for row in asked]
    )


def _blocks(rows: int, columns: int) -> Iterator[slice]:
    height = max(1, _SIMILARITIES_AT_ONCE // columns)
    return (slice(top, top + height) for top in range(0, rows, height))
