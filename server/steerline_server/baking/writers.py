"""Which weights must do each edit.

A *writer* is a module that writes to the residual stream: the embeddings, and each block's two output projections.
The stream is the sum of what the writers have written so far.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from steerline_data.errors import SteerlineError
from steerline_data.fixed_edits import Addition, FixedEdit, Projection, Zeroing
from steerline_data.sites import Site


class Writer(NamedTuple):
    kind: Literal["embeddings", "attention", "mlp"]
    layer: int = 0


EMBEDDINGS = Writer("embeddings")


@dataclass
class WriterEdits:
    """What is done to a writer's input, and then to its output. Each list is in the order in which its edits act."""

    of_input: list[FixedEdit] = field(default_factory=list)
    of_output: list[FixedEdit] = field(default_factory=list)

    @property
    def adds(self) -> bool:
        return any(isinstance(edit, Addition) for edit in (*self.of_input, *self.of_output))

    @property
    def only_adds(self) -> bool:
        return all(isinstance(edit, Addition) for edit in (*self.of_input, *self.of_output))


def edits_by_writer(edits: Sequence[FixedEdit]) -> dict[Writer, WriterEdits]:
    """Returns what each writer must do.

    An edit of one writer's input or output is exact. So is an addition to the stream, which the last writer before it
    makes. A projection of the stream is not: it is made by the two writers before it, and what earlier layers wrote
    stays. Editing those too would change all that their blocks compute, which was measured to keep less.

    For example, a projection at `resid_post` of layer 5 goes to that layer's attention and MLP, and an addition there
    to its MLP alone.
    """
    by_writer: dict[Writer, WriterEdits] = defaultdict(WriterEdits)
    stream_additions: list[Addition] = []
    for edit in edits:
        site = edit.site
        writer = _last_writer(site)
        if site.component in ("heads", "neurons"):
            by_writer[writer].of_input.append(edit)
        elif not is_of_the_stream(site):
            by_writer[writer].of_output.append(edit)
        elif isinstance(edit, Zeroing):
            raise SteerlineError(f"no weights can zero or replace the whole stream, as at {site.component}; serve it")
        elif isinstance(edit, Addition):
            stream_additions.append(edit)
        else:
            for nearest in _nearest_writers(writer):
                by_writer[nearest].of_output.append(edit)
            if stream_additions:
                stream_additions.append(_taken_out_of(stream_additions, edit))

    # These come last, so that no projection from further on takes them out before their blocks have read them.
    for addition in stream_additions:
        by_writer[_last_writer(addition.site)].of_output.append(addition)
    return dict(by_writer)


def is_of_the_stream(site: Site) -> bool:
    """Tells whether the site is the sum of many writers. The input of layer 0 is the embeddings alone."""
    return site.component in ("resid_pre", "resid_mid", "resid_post") and site != Site(0, "resid_pre")


def _taken_out_of(additions: Sequence[Addition], projection: Projection) -> Addition:
    """Returns what the projection does to the additions before it. That is the same for every token, so it is exact."""
    added = np.sum([addition.row for addition in additions], axis=0)  # [hidden]
    along_the_basis = (added @ projection.basis.T) @ projection.basis
    return Addition(projection.site, -projection.alpha * along_the_basis)


def _last_writer(site: Site) -> Writer:
    """Returns the writer whose input or output the site is or, for the stream, the last that has written to it."""
    if site.component == "resid_pre":
        return Writer("mlp", site.layer - 1) if site.layer else EMBEDDINGS
    if site.component in ("heads", "attn_out", "resid_mid"):
        return Writer("attention", site.layer)
    assert site.component in ("neurons", "mlp_out", "resid_post")  # the SDK refuses q, k and v, which have no writer
    return Writer("mlp", site.layer)


def _nearest_writers(last: Writer) -> list[Writer]:
    """Returns the writer and the one before it. Those of layer 0 come with the embeddings."""
    if last.layer == 0:
        return [EMBEDDINGS, last] if last.kind == "attention" else [EMBEDDINGS, Writer("attention", 0), last]
    before = Writer("mlp", last.layer - 1) if last.kind == "attention" else Writer("attention", last.layer)
    return [before, last]
