"""Put a sampler's log-probabilities on a reply's tokens, in about linear time."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from isograd.data.chat.records import SampledToken
from isograd.data.chat.vocabulary import Vocabulary

_LOST = "\ufffd".encode()  # what decoding leaves of a part of a letter
_LONGEST_GROUP = 32  # tokens that are split differently, between two boundaries that both sides have
_ANCHOR = 3  # equal tokens in a row, at which matching goes on after a difference


class Token(NamedTuple):
    content: bytes
    id: int | None
    logprob: float = math.nan


def align(
    sampled: Sequence[SampledToken], ours: list[int], reply: bytes, vocabulary: Vocabulary, barred: Collection[int]
) -> list[Token]:
    """The tokens to train on: the sampled ones if they spell `reply`, else `ours` with what can be matched.

    `ours` spell `reply`, and end with the end-of-turn token. No `barred` id is ever taken from the sampler.
    """
    own = [Token(vocabulary.bytes_of(number), number) for number in ours]
    if not sampled:
        return own
    readings = [[_read(token, as_pieces, vocabulary, barred) for token in sampled] for as_pieces in (True, False)]
    end = own[-1]
    for reading in readings:
        whole = reading if reading[-1].id == end.id else [*reading, end]  # servers often leave that one out
        if all(token.id is not None for token in whole) and _spells(whole[:-1], reply.removesuffix(end.content)):
            return whole
    matched = [_match(reading, own) for reading in readings]
    return max(matched, key=lambda tokens: sum(len(t.content) for t in tokens if not math.isnan(t.logprob)))


def _read(token: SampledToken, as_piece: bool, vocabulary: Vocabulary, barred: Collection[int]) -> Token:
    """Whether "é" is a letter or a vocabulary's name for one byte shows only in the reply as a whole."""
    number = token.id if token.id is not None and 0 <= token.id < vocabulary.size else None
    if number is None and as_piece:
        number = vocabulary.id_of_piece(token.text)
    if number is not None:
        content = vocabulary.bytes_of(number)
    else:
        content = token.content or _text_bytes(token.text)
        number = None if _LOST in content or not content else vocabulary.id_of_bytes(content)
    return Token(content, None if number in barred else number, token.logprob)


def _text_bytes(text: str) -> bytes:
    if text.startswith("bytes:\\x"):  # the older completion API's name for a part of a letter
        try:
            return bytes.fromhex(text[6:].replace("\\x", ""))
        except ValueError:
            pass
    return text.encode()


def _spells(tokens: Sequence[Token], reply: bytes) -> bool:
    """A template may have trimmed what was sampled, and a server has replaced broken letters."""
    sampled, rendered = _joined(tokens).decode(errors="replace"), reply.decode(errors="replace")
    return sampled.strip() == rendered.strip() and rendered in sampled


def _match(sampled: list[Token], own: list[Token]) -> list[Token]:
    """From the start while the two agree, then from the end, and only then by searching what lies between."""
    if sampled[-1].id != own[-1].id and len(own) > 1:
        return _match([*sampled, own[-1]], own)
    head, i, j = _walk(sampled, own, 0, 0)
    tail, from_end, own_from_end = _walk(_mirrored(sampled[i:]), _mirrored(own[j:]), 0, 0, mirrored=True)
    sampled, own = sampled[: len(sampled) - from_end], own[: len(own) - own_from_end]
    places: dict[tuple[bytes, ...], list[int]] = {}
    for place in range(j, len(own) - _ANCHOR + 1):
        places.setdefault(_key(own, place), []).append(place)
    while anchor := _nearest_anchor(sampled, i, j, places):
        head += own[j : anchor[1]]
        run, i, j = _walk(sampled, own, *anchor)
        head += run
    return head + own[j:] + _mirrored(tail)


def _mirrored(tokens: list[Token]) -> list[Token]:
    return [token._replace(content=token.content[::-1]) for token in reversed(tokens)]


def _key(tokens: list[Token], start: int) -> tuple[bytes, ...]:
    return tuple(token.content for token in tokens[start : start + _ANCHOR])


def _nearest_anchor(
    sampled: list[Token], i: int, j: int, places: dict[tuple[bytes, ...], list[int]]
) -> tuple[int, int] | None:
    best = None
    for start in range(i, len(sampled)):
        if best and start + j >= sum(best):
            break
        later = places.get(_key(sampled, start), [])
        if (found := bisect.bisect_left(later, j)) < len(later) and (not best or start + later[found] < sum(best)):
            best = start, later[found]
    return best


def _walk(
    sampled: list[Token], own: list[Token], i: int, j: int, mirrored: bool = False
) -> tuple[list[Token], int, int]:
    """The tokens for as long as the two sides agree, and where each side then stands."""
    tokens = []
    while i < len(sampled) and j < len(own):
        if sampled[i].content != own[j].content and (group := _group(sampled, own, i, j)):
            tokens += _resplit(sampled[i : group[0]], own[j : group[1]])
            i, j = group
        elif _is_decoding_of(*(side.content[:: -1 if mirrored else 1] for side in (sampled[i], own[j]))):
            tokens.append(own[j]._replace(logprob=sampled[i].logprob))
            i, j = i + 1, j + 1
        else:
            break
    return tokens, i, j


def _is_decoding_of(sampled: bytes, own: bytes) -> bool:
    """Decoded on its own, a token loses the parts of letters, and under SentencePiece its leading space."""
    return sampled in (own, own.decode(errors="replace").encode(), own.removeprefix(b" "))


def _group(sampled: list[Token], own: list[Token], i: int, j: int) -> tuple[int, int] | None:
    """Where the shortest runs from `i` and `j` that spell the same end."""
    theirs, ours, m, n = sampled[i].content, own[j].content, i + 1, j + 1
    while theirs != ours:
        if max(m - i, n - j) > _LONGEST_GROUP:
            return None
        if ours.startswith(theirs) and m < len(sampled):
            theirs, m = theirs + sampled[m].content, m + 1
        elif theirs.startswith(ours) and n < len(own):
            ours, n = ours + own[n].content, n + 1
        else:
            return None
    return m, n


def _resplit(sampled: list[Token], own: list[Token]) -> list[Token]:
    if all(token.id is not None for token in sampled):
        return sampled
    if len(own) == 1:
        return [own[0]._replace(logprob=sum(token.logprob for token in sampled))]
    if len(own) == len(sampled) and not all(token.content for token in sampled):  # a letter's parts, given as ""
        return [token._replace(logprob=theirs.logprob) for token, theirs in zip(own, sampled, strict=True)]
    return own  # a probability cannot be shared out


def _joined(tokens: Sequence[Token]) -> bytes:
    return b"".join(token.content for token in tokens)
