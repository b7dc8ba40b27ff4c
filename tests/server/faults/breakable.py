"""The real command, over a device that a prompt can break for good, as a fault in a CUDA kernel does."""

from steerline_cli.main import main
from steerline_server.engines.torch.engine import TorchEngine

FLUKE = (300, 300)  # this prompt fails its own batch
POISON = (301, 301)  # this one fails every batch from then on
real_run = TorchEngine.run
seen = set()


def breakable(self, items, *rest):
    seen.update(item.tokens for item in items)
    if POISON in seen or any(item.tokens == FLUKE for item in items):
        raise RuntimeError("a secret prompt upset the device")
    return real_run(self, items, *rest)


if __name__ == "__main__":
    TorchEngine.run = breakable
    main()
