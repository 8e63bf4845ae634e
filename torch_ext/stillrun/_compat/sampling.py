"""Top-p sampling that sorts only the tokens that may stay."""

from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper


class TopP(TopPLogitsWarper):  # type: ignore[misc]
    """A token stays if those above it have less than `top_p` between them."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        rows = [self.filter(row) for row in scores]
        return super().__call__(input_ids, scores) if any(row is None for row in rows) else torch.stack(rows)  # type: ignore[arg-type]

    def filter(self, scores: Tensor) -> Tensor | None:
        """None for a row that is left to the library."""
        shares = scores.softmax(0)
        # However many tokens lie below this, they have at most `1 - top_p` between them.
        (places,) = (shares > (1 - self.top_p) / len(scores)).nonzero(as_tuple=True)
        if len(places) < self.min_tokens_to_keep:
            return None
        best, order = scores[places].sort(descending=True)
        ranked = shares[places[order]].double()
        count = max(int((ranked.cumsum(0) - ranked < self.top_p).sum()), self.min_tokens_to_keep)
        if count < len(best) and best[count] == best[count - 1]:  # The library's sort decides a tie, and is not stable.
            return None
        return torch.full_like(scores, self.filter_value).index_put_((places[order[:count]],), best[:count])


class Processors:
    """Stands in for a model's `_get_logits_processor`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        processors = type(self.model)._get_logits_processor(self.model, *args, **kwargs)
        for place, one in enumerate(processors):
            if type(one) is TopPLogitsWarper:
                processors[place] = TopP(one.top_p, one.filter_value, one.min_tokens_to_keep)
        return processors
