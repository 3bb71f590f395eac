"""What the mixer would be told at every target, behind stores of several sizes, from one pass of the model.

A vocabulary of 50,000 makes whole distributions too large to keep, and too slow to go through for each store. So the
wide work is done once, and only the tokens that some store could nominate go further.
Shapes: N positions, K candidates, P tokens of a shortlist, L lookups, M matches of each.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from golf import inside as gpt

NO_STORE = 0  # In place of a size: the mixer as with MIXER_STORE=0.
WIDE_TILE = 8  # Rows of the vocabulary's width that are tallied at once: few, so that they stay in a CPU's cache.


class Observed(NamedTuple):
    candidates: Tensor  # [N, K]
    log_p: Tensor  # [N, K], the model's.
    features: Tensor  # [N, K, any]
    context: Tensor  # [N, any]


class Lookups(NamedTuple):
    followers: Tensor  # [L, N, M]
    found: Tensor
    likeness: Tensor


class Shortlist(NamedTuple):
    tokens: Tensor  # [N, P], sorted. A token's first place stands for it, and its others have no probability.
    log_p: Tensor
    tallies: Tensor  # [decays, N, 3, P]
    context: Tensor  # [N, any], of the whole distribution.


class Store:
    """The scored text as the end of a longer stream, whose start is only looked up."""

    def __init__(self, before: Tensor, scored: Tensor, orders: tuple[int, ...]) -> None:
        self.offset = len(before)
        self.inputs = torch.cat([before, scored])
        self.matches = gpt.Matches(self.inputs, orders)

    def look_up(self, t: Tensor, start: Tensor) -> Lookups:
        t = t + self.offset
        s, found = self.matches.find(t, start + self.offset)
        return Lookups(self.inputs[(s + 1).minimum(t[:, None])] * found, found, self.matches.likeness(t, s))


class Recorder(gpt.Correction):
    """Corrects nothing, and notes what `Mixer.observe` would give behind each store."""

    def __init__(self, job: gpt.Job, tokens: np.ndarray, edges: np.ndarray, stores: dict[int, np.ndarray]) -> None:
        """`stores` has the text that comes before `tokens` in each. NO_STORE is added to them."""
        super().__init__(job, tokens[:-1], edges)
        upload = job.world.upload
        self.candidates = min(job.cfg.mixer_candidates, job.cfg.vocab_size)
        self.tallies = gpt.Tallies(edges, upload)
        self.stores = {NO_STORE: Store(self.inputs[:0], self.inputs, gpt.DOCUMENT_ORDERS)}
        for size, before in stores.items():
            self.stores[size] = Store(upload(before.astype(int)), self.inputs, gpt.DOCUMENT_ORDERS + gpt.STORE_ORDERS)
        self.targets = upload(tokens[1:].astype(int))
        self.nats = torch.zeros(len(self.inputs))  # The model's own.
        self.observed: dict[int, Observed] = {}

    @torch.no_grad()
    def correct(self, log_p: Tensor, positions: np.ndarray) -> Tensor:
        t, start = self.world.upload([positions, gpt.document_starts(self.edges, positions)])
        self.nats[positions] = -log_p.gather(1, self.targets[t, None])[:, 0].cpu()
        lookups = {size: store.look_up(t, start) for size, store in self.stores.items()}
        followers = torch.cat([some.followers for some in lookups.values()]).transpose(0, 1).flatten(1)
        shortlist = self.shortlist(log_p, positions, followers)
        for size, some in lookups.items():
            self.note(size, positions, self.observe(shortlist, some, t - start))
        return log_p

    def shortlist(self, log_p: Tensor, positions: np.ndarray, followers: Tensor) -> Shortlist:
        """A candidate has followed some match, or else would be one with no lookups at all."""
        t, start = self.world.upload([positions, gpt.document_starts(self.edges, positions)])
        no_lookups = followers.new_zeros(0, 1, 1)
        tiles = []
        for at in range(0, len(positions), WIDE_TILE):
            rows = slice(at, at + WIDE_TILE)
            tallies = self.tallies.advance(positions[rows], log_p[rows], self.inputs[t[rows]])
            unaided = gpt.nominate(log_p[rows].exp(), tallies, no_lookups, no_lookups, self.candidates)
            tokens = torch.cat([unaided, followers[rows]], 1).sort().values
            tallies = tallies.gather(3, tokens[:, None].expand(*tallies.shape[:3], -1))
            context = gpt.model_evidence(log_p[rows], unaided, (t - start)[rows]).context
            tiles.append((tokens, tallies.transpose(0, 1), context))
        tokens, tallies, context = map(torch.cat, zip(*tiles))
        is_repeat = tokens.diff(prepend=tokens[:, :1] - 1) == 0
        return Shortlist(tokens, log_p.gather(1, tokens).masked_fill(is_repeat, -1e4), tallies.transpose(0, 1), context)

    def observe(self, shortlist: Shortlist, lookups: Lookups, age: Tensor) -> Observed:
        followers, found, likeness = lookups
        places = torch.stack([torch.searchsorted(shortlist.tokens, some) for some in followers])
        chosen = gpt.nominate(shortlist.log_p.exp(), shortlist.tallies, places * found, found, self.candidates)
        candidates = shortlist.tokens.gather(1, chosen)
        log_p = shortlist.log_p.gather(1, chosen)
        own = gpt.model_evidence(log_p, torch.arange(self.candidates).to(chosen).expand_as(chosen), age)
        tallied = gpt.tally_features(shortlist.tallies, chosen)
        features = torch.cat([own.features, tallied, gpt.match_features(followers, found, likeness, candidates)], 2)
        context = torch.cat([shortlist.context, 0.5 * found.sum(2).log1p().T], 1)
        return Observed(candidates.int(), log_p, features.half(), context.half())

    def note(self, size: int, positions: np.ndarray, observed: Observed) -> None:
        if size not in self.observed:
            tables = (torch.zeros(len(self.inputs), *part.shape[1:], dtype=part.dtype) for part in observed)
            self.observed[size] = Observed(*tables)
        for table, part in zip(self.observed[size], observed):
            table[positions] = part.cpu()
