"""Tables and specs for `fit_many`, made without an estimator."""

from contextlib import contextmanager

from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Candidate, FitSpec
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.scan.table import open_table
from daskgmm._model.registry import ModelType
from daskgmm._starts.automatic import Automatic
from daskgmm._starts.partitioner import Partitioner
from daskgmm._summaries.summary import survey


@contextmanager
def surveyed(X, sample_rows=2000):
    """The open table and its summary. The sample is small, so that scans have work left."""
    with open_table(X, Decoder(Schema.of(X, None, []), "raise")) as table:
        yield table, survey(table, 0, sample_rows)[None]


def spec_of(summary, model, starts, **options):
    """A start may be just its number of components, for the automatic one."""
    partitioner, candidates = Partitioner(summary, 0, 1000), []
    for given in starts:
        start = Automatic(given, partitioner) if isinstance(given, int) else given
        own = model.for_rows(summary, start.k) if isinstance(model, ModelType) else model
        candidates.append(Candidate(MStep(own), start))
    return FitSpec(summary, candidates, seed=0, **options)
