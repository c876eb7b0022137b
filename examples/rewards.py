def order_number(answer: str, expected: str) -> float:
    """1 for the number alone. Partial credit for the number among other words gives a weak model a way in."""
    return 0.5 + 0.5 * len(expected) / len(answer) if expected in answer else 0.0
