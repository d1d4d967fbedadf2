"""The passes, in the order in which a replica makes them."""

from reslens.tasks.passes.context_passes import Attention, WithoutContext
from reslens.tasks.passes.embeddings import Embeddings
from reslens.tasks.passes.further_pass import Pass, Setup
from reslens.tasks.passes.p_true import PTrue
from reslens.tasks.passes.rauq import Rauq
from reslens.tasks.passes.samples import Samples
from reslens.tasks.passes.sentences import Sentences
from reslens.tasks.passes.states import HiddenStates, SentenceStates

PASSES: tuple[type[Pass], ...] = (
    Embeddings,
    HiddenStates,
    PTrue,
    Rauq,
    Samples,
    WithoutContext,
    Sentences,
    Attention,
    SentenceStates,
)


def prepare_passes(setup: Setup) -> tuple[Pass, ...]:
    return tuple(kind.prepare(setup) for kind in PASSES if kind.wanted(setup))
