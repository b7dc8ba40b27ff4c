"""The real command, over a device that a prompt can break for good, as a fault in a CUDA kernel does."""

from steerline_cli.main import main
from steerline_server.engines.torch.engine import TorchEngine

FLUKE, POISON = (300, 300), (301, 301)
run, seen = TorchEngine.run, set()


def breakable(self, items, *rest):
    seen.update(item.tokens for item in items)
    if POISON in seen or any(item.tokens == FLUKE for item in items):
        raise RuntimeError("a secret prompt upset the device")
    return run(self, items, *rest)


if __name__ == "__main__":
    TorchEngine.run = breakable
    main()
