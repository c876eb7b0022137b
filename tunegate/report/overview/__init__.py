"""One page for all pipelines: whether production is getting better, and what needs a person."""
