"""Decode the chosen frames of a video with OpenCV."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from transformers.video_utils import VideoMetadata

from isograd.data.decoding import UnreadableImage, check_size
from isograd.data.sources import Image

MAX_FRAMES = 10**6
MAX_DECODED_BYTES = 2**33

# FFmpeg also plays lists of other files and of URLs, which would get past the limits on both.
_CONTAINERS = (
    (4, b"ftyp"), (4, b"moov"), (4, b"mdat"), (4, b"wide"), (8, b"AVI "), (0, b"\x1aE\xdf\xa3"), (0, b"GIF8"),
    (0, b"OggS"), (0, b"FLV"), (0, b"\0\0\1\xba"),
)  # fmt: skip


def decode_video(
    video: Path | bytes, choose: Callable[[VideoMetadata], Sequence[int]], fit: Callable[[Image, int], Image]
) -> tuple[np.ndarray, VideoMetadata]:
    """[frames, height, width, 3] in RGB. `fit` gets each frame, and how many there are."""
    with _opened(video) as capture:
        keys = (cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)
        count, fps, width, height = map(capture.get, keys)
        if not (capture.isOpened() and math.isfinite(fps) and fps > 0):
            raise UnreadableImage("is damaged, or in a codec that OpenCV lacks")
        check_size(int(width), int(height))
        if count > MAX_FRAMES:
            raise UnreadableImage(f"is over the limit of {MAX_FRAMES:,} frames")
    total = int(count)
    for _ in range(2):  # a header may have no count, or an estimate
        if total > 0:
            metadata = VideoMetadata(total, fps, int(width), int(height), total / fps, "opencv")
            metadata.frames_indices = indices = [int(index) for index in choose(metadata)]
            if (frames := _read(video, indices, fit)) is not None:
                return frames, metadata
        with _opened(video) as capture:
            total = next((n for n in range(MAX_FRAMES) if not capture.grab()), 0)
        if total < 0.9 * count - 1:
            break
    raise UnreadableImage("is damaged or cut short")


def _read(video: Path | bytes, indices: list[int], fit: Callable[[Image, int], Image]) -> np.ndarray | None:
    frames, passed = [], 0
    with _opened(video) as capture:
        for index in indices:
            # Seeking lands on different frames in different codecs.
            grabbed = all(capture.grab() for _ in range(passed, index + 1))
            passed, (decoded, frame) = index + 1, capture.retrieve()
            if not (grabbed and decoded):
                return None
            frames.append(fit(np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), np.uint8), len(indices)))
            if frames[0].nbytes * len(indices) > MAX_DECODED_BYTES:
                raise UnreadableImage(f"would decode to over {MAX_DECODED_BYTES:,} bytes; set data.media.max_pixels")
    return np.stack(frames) if frames else None


@contextmanager
def _opened(video: Path | bytes) -> Iterator[cv2.VideoCapture]:
    if isinstance(video, bytes):
        with tempfile.NamedTemporaryFile() as file:
            file.write(video)
            file.flush()
            with _opened(Path(file.name)) as capture:
                yield capture
        return
    with video.open("rb") as stream:
        head = stream.read(12)
    if not any(head.startswith(magic, offset) for offset, magic in _CONTAINERS):
        raise UnreadableImage("is no MP4, MOV, AVI, Matroska, WebM, GIF, Ogg, FLV or MPEG file")
    capture = cv2.VideoCapture(str(video), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        yield capture
    finally:
        capture.release()
