"""Lets the thought serve as the answer, in a reply that ends without one (`promote_reasoning`, and rule O6)."""

from proxy.rewrite.plan import Plan
from proxy.text.endings import without_fence
from proxy.text.pieces import Held


class Promotion:
    """It keeps the thought. Its owner drops it once an answer begins."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._thought: Held | None = Held()  # None once it has outgrown the limit

    def add(self, reasoning: str) -> None:
        if self._thought:
            self._thought.add("reasoning", reasoning)
            if self._thought.size > self._plan.text.limit:
                self._thought = None

    def answer(self, *, was_reasoning_by_belief: bool) -> str:
        """Empty if the thought is not to be promoted."""
        if not (self._thought and (self._plan.rules.promote_reasoning or was_reasoning_by_belief)):
            return ""
        thought = self._thought.take_text()
        return without_fence(thought) if self._plan.text.json_answer else thought
