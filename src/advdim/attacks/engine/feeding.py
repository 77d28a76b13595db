"""Bringing the next chunk of images to the device while this one is attacked."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


def ahead(chunks: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    if device.type != "cuda":
        yield from chunks
        return
    source, stream = iter(chunks), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def fetch() -> Tensor | None:
        chunk = next(source, None)
        with torch.cuda.stream(stream):
            return None if chunk is None else chunk.to(device)

    with ThreadPoolExecutor(1) as thread:
        chunk = fetch()
        while chunk is not None:
            following = thread.submit(fetch)
            chunk.record_stream(torch.cuda.current_stream(device))
            yield chunk
            chunk = following.result()
