"""open_clip's trainer. On several CPU ranks it gives DDP a device, which torch refuses, so that is dropped."""

import sys
from typing import Any

import torch
from open_clip_train.main import main


class OnAnyDevice(torch.nn.parallel.DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, device_ids: Any = None, **options: Any) -> None:
        super().__init__(module, device_ids if torch.cuda.is_available() else None, **options)


if __name__ == "__main__":
    torch.nn.parallel.DistributedDataParallel = OnAnyDevice
    main(sys.argv[1:])
