"""All that goes up: the plan for a request, its body for one upstream, and whether to ask again. No I/O."""
