"""Inside the layer loop, the host must only queue work: a value that it reads back makes it wait for a GPU."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from steerline_data.sites import QKV, Site
from steerline_server.engines.edits.edit import CaseList
from steerline_server.engines.generation import MonitorDirection, MonitorFeature
from steerline_server.engines.items import Item
from steerline_server.engines.readouts.attention import AttentionRows
from steerline_server.engines.readouts.states import Activations, Features, StateLens, States
from steerline_server.engines.torch.kernels import onednn
from steerline_server.engines.torch.shared import path as shared_path
from support.peculiarities import IGNORED
from support.random_saes import KINDS, random_sae
from support.random_steers import STEM, random_steer, served_with_vectors

TO_HOST = {"tolist", "numpy", "cpu", "item", "__array__"}
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class ReadBack(Exception):
    pass


class NoCopies(TorchFunctionMode):
    """Catches copies to the host. On a CPU they reach no operator, so `NoWaiting` would miss them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in TO_HOST:
            raise ReadBack(function.__name__)
        return function(*args, **(kwargs or {}))


class NoWaiting(TorchDispatchMode):
    """Catches operators whose result or shape depends on values that are on the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        indexes_without_mask = operator is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        if not indexes_without_mask:
            if WAITING & set(operator.tags):
                raise ReadBack(operator)
            with self:  # inference mode hands over operators such as `item` whole
                if (result := operator.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "read", [bool, int, torch.Tensor.tolist, torch.nonzero, lambda x: x[x > 0], torch.unique, torch.where]
)
def test_the_watch_sees_each_way_of_reading_back(read):
    with torch.inference_mode(), NoCopies(), NoWaiting(), pytest.raises(ReadBack):
        read(torch.ones(1) > 0)


# transformers' dynamic RoPE reads a length back, but only when the rotary tables double.
@pytest.mark.parametrize("name", [name for name in IGNORED if name != "llama-dynamic-rope"])
def test_no_family_reads_back_under_any_steer_or_readout(name, tiny_model, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")  # which, with the next line, leaves the code that a GPU runs
    monkeypatch.setattr(onednn, "supports", lambda *_: False)
    served, vectors = served_with_vectors(tiny_model(name))
    rng = np.random.default_rng(0)
    watched = []
    widths = [(site, width) for site, width in served.info.site_widths.items() if site not in QKV][: len(KINDS)]
    saes = []
    for kind, (site, width) in enumerate(widths):
        layers = served.info.layers_with(site)
        saes.append(random_sae(site, layer=layers[kind % len(layers)], width=width, kind=kind))
    served.sets += saes
    run_layers = shared_path.run_layers

    def run_watched(*args):
        with NoCopies(), NoWaiting():
            result = run_layers(*args)
        watched.append(result)
        return result

    monkeypatch.setattr(shared_path, "run_layers", run_watched)
    cases = [[random_steer(rng, served.info, saes)] for _ in range(24)]
    one_head = Site(2, "k" if "k" in served.info.site_widths else "heads", (0,))
    reads = [
        States((Site(2),), [3, 5], Activations(served.info.hidden)),
        States((Site(2),), [3, 5], Activations(served.info.hidden), pooled=True),
        States((Site(2),), [3, 5], StateLens(2)),
        States((one_head,), [3, 5], Activations(served.info.width(one_head))),
        AttentionRows(layers=[0, 3], heads=range(4), positions=[3, 19]),
        AttentionRows(layers=[1], heads=[2, 0], positions=[12], keys=[0, 4]),
    ]
    reads += [States((Site(sae.layer, sae.site),), [3], Features(sae)) for sae in saes]
    scored = served.item(STEM, cases, [[9], [10, 11]])
    captures = [Item(tuple(STEM), CaseList([()]), (read,)) for read in reads]
    served.run([scored, *captures])
    served.run(captures)  # which now follow cached prefixes
    monitors = [MonitorDirection(Site(1), vectors["a-resid_post"][1])]
    monitors += [MonitorFeature(sae, 3) for sae in saes]
    served.generate([served.generation(STEM, case, 2, monitors=monitors) for case in cases[:4]])
    assert len(watched) >= 3
