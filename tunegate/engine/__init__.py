"""Generation. The gate, rollouts, `chat`, `predict` and the endpoint all decode through `decoding.advance`."""
