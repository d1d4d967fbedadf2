"""Which rows advance together: as many as memory holds, and new ones as those end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from reslens.tasks.forward.packed import Preambles
from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.forward.slot_steps import SlotSteps
from reslens.tasks.forward.steps import CachedSteps, RecomputedSteps, Steps
from reslens.tasks.forward.tree_steps import GROWTH, TreeSteps
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.cache_shape import CacheShape
from reslens.tasks.models.devices import is_out_of_memory
from reslens.tasks.prompts.encoded import Tokens, shared_length

StepsClass = type[SlotSteps | CachedSteps | RecomputedSteps]
# From the prompts of the rows and of those that wait, how many of the latter fit.
Room = Callable[[Sequence[Tokens], Sequence[Tokens]], int]

_SHORTEST_PREAMBLE = 16  # that is worth keeping from batch to batch
_MOST_TREE_KEYS = 16_384  # every row meets every key, so beyond this attention would dominate
# Reading prompts takes a pass over the weights, as a step of all rows does. So new rows wait
# until there is room for this share of the rows, which in a small batch is as soon as one ends.
_WORTH_STARTING = 1 / 8
_log = logging.getLogger(__name__)


class Batch:
    """A row is known by the index of its prompt."""

    def __init__(
        self, steps: Steps, prompts: Sequence[Tokens], order: Sequence[int], room: Room
    ) -> None:
        self.steps = steps
        self.rows: list[int] = []  # those being written
        self._prompts, self._room = prompts, room
        self._waiting = list(order)

    def advance(self, next_tokens: Mapping[int, int]) -> Tensor:
        """Rows without a next token end. Returns the (row, layer, width) at the ends of `rows`."""
        if self.rows:
            self.steps.keep([place for place, row in enumerate(self.rows) if row in next_tokens])
            self.rows = [row for row in self.rows if row in next_tokens]
        pieces = []
        if self.rows:
            pieces.append(self.steps.advance([next_tokens[row] for row in self.rows]))
        if count := self._n_to_start():
            new, self._waiting = self._waiting[:count], self._waiting[count:]
            pieces.append(self.steps.start(self._prompts_of(new)))
            self.rows += new
        return torch.cat(pieces) if pieces else torch.empty(0)

    def _n_to_start(self) -> int:
        if not self._waiting:
            return 0
        room = self._room(self._prompts_of(self.rows), self._prompts_of(self._waiting))
        if not self.rows:
            return max(1, room)
        is_worth_it = room >= min(len(self._waiting), _WORTH_STARTING * len(self.rows))
        return room if is_worth_it else 0

    def _prompts_of(self, rows: Sequence[int]) -> list[Tokens]:
        return [self._prompts[row] for row in rows]


class CheckedModel(Protocol):
    """What tasks/lens/engine.py has learnt of a model."""

    stack: Stack
    longest_packed: int
    preambles: Preambles

    @property
    def sizes(self) -> Sizes: ...
    @property
    def steps(self) -> StepsClass: ...


class Stepper:
    """Finds the quickest way to advance some prompts that is right for the model."""

    def __init__(self, model: CheckedModel) -> None:
        self._model = model

    @cached_property
    def cache_shape(self) -> CacheShape:
        """Measured on the cache that one token leaves."""
        steps = CachedSteps(self._model.stack)
        steps.start([self._model.stack.probe_tokens(1)])
        return CacheShape.of_layers(steps.hand_over([0]))

    def batch(self, prompts: Sequence[Tokens], new_tokens: int, preamble: int) -> Batch:
        """`prompts` are sorted, and may repeat. Their first `preamble` tokens are the run's."""
        model, sizes = self._model, self._model.sizes
        if preamble < _SHORTEST_PREAMBLE:
            preamble = 0
        new_tree = partial(TreeSteps, model.stack, sizes.pack_tokens, preamble, model.preambles)
        longest = max(map(len, prompts))

        by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        if model.steps is SlotSteps:
            room = partial(_room_in_slots, sizes, self.cache_shape, new_tokens)
            distinct = list(dict.fromkeys(prompts))
            by_tree = longest <= model.longest_packed and _share_much(distinct, preamble, 0)
            steps: Steps = SlotSteps(model.stack, sizes.pack_tokens, new_tree if by_tree else None)
        else:
            room = partial(_room_once_empty, sizes, new_tokens)
            steps = model.steps(model.stack)

        can_share = longest + new_tokens <= model.longest_packed
        if can_share and _share_much(prompts, preamble, new_tokens):
            tree = new_tree()
            max_keys = self._max_tree_keys()
            tree_room = partial(
                _room_in_tree, tree, sizes.most_rows, max_keys, new_tokens, preamble
            )
            rows_apart = min(len(prompts), room([], [prompts[index] for index in by_length]))
            if tree_room([], prompts) >= rows_apart:
                return Batch(tree, prompts, range(len(prompts)), tree_room)
        return Batch(steps, prompts, by_length, room)

    def _max_tree_keys(self) -> int:
        sizes = self._model.sizes
        if self._model.steps is not SlotSteps:
            return min(sizes.unsplit_tokens, _MOST_TREE_KEYS)
        in_memory = sizes.cache_bytes / GROWTH / sum(self.cache_shape.token_bytes)
        return min(int(in_memory), _MOST_TREE_KEYS)


def _share_much(prompts: Sequence[Tokens], preamble: int, new_tokens: int) -> bool:
    """Whether a prefix tree saves half of the tokens, if each prompt gets `new_tokens` more."""
    pairs = pairwise([prompts[0][:preamble], *prompts])
    n_shared = sum(shared_length(previous, prompt) for previous, prompt in pairs)
    return 2 * n_shared >= sum(map(len, prompts)) + len(prompts) * new_tokens


def _room_in_slots(
    sizes: Sizes,
    shape: CacheShape,
    new_tokens: int,
    rows: Sequence[Tokens],
    waiting: Sequence[Tokens],
) -> int:
    """The longest prompts go first, and all rows are padded to the longest."""
    longest = (rows or waiting)[0]
    return sizes.rows_at_once(shape, len(longest) + new_tokens) - len(rows)


def _room_once_empty(
    sizes: Sizes, new_tokens: int, rows: Sequence[Tokens], waiting: Sequence[Tokens]
) -> int:
    if rows:
        return 0
    return min(sizes.most_rows, sizes.unsplit_tokens // (len(waiting[0]) + new_tokens))


def _room_in_tree(
    tree: TreeSteps,
    most_rows: int,
    max_keys: int,
    new_tokens: int,
    preamble: int,
    rows: Sequence[Tokens],
    waiting: Sequence[Tokens],
) -> int:
    n_keys = max(tree.n_keys, preamble) + len(rows) * new_tokens
    candidates = waiting[: most_rows - len(rows)]
    for count, (previous, prompt) in enumerate(pairwise([waiting[0][:preamble], *candidates])):
        n_keys += len(prompt) - shared_length(previous, prompt) + new_tokens
        if n_keys > max_keys:
            return count
    return len(candidates)


def choose_steps(stack: Stack) -> StepsClass:
    """The quickest kind that gives the plain numbers while rows come and go."""
    for kind in (SlotSteps, CachedSteps):
        try:
            if _agrees(stack, kind(stack)):
                return kind
        except Exception as error:  # a model with a cache of its own may reject ours in any way
            if is_out_of_memory(error):
                raise
            _log.debug("the model does not take %s", kind.__name__, exc_info=True)
    return RecomputedSteps


def _agrees(stack: Stack, steps: Steps) -> bool:
    """A short row outlives a long one. Where rows can join, the long one then starts again."""
    tokens = stack.probe_tokens(16)
    long, short = tokens[:11], tokens[11:]
    stepped_states = [
        steps.start([long[:-1], short[:-3]])[1],
        steps.advance([long[-1], short[-3]])[1],
    ]
    steps.keep([1])
    stepped_states.append(steps.advance([short[-2]])[0])
    expected = stack.read_alone(short)[-4:]
    if isinstance(steps, SlotSteps):
        steps.start([long[:-1]])
        stepped_states += steps.advance([short[-1], long[-1]])
        expected = torch.cat([expected, stack.read_alone(long)[-1:]])
    else:
        stepped_states += steps.advance([short[-1]])
    return stack.agree(torch.stack(stepped_states), expected)
