"""What the recipes share: a model, a prompt and one tool."""

import os

MODEL = os.environ.get("SHOP_MODEL", "gpt-4o-mini")
INSTRUCTIONS = "You answer questions about orders. Look an order up before you say anything about it."


def order_status(order: int) -> str:
    """Look up the status of an order by its number."""
    return f"Order {order} is {'delayed' if order % 2 else 'shipped'}."
