"""What a call costs, from the price table that genai-prices ships."""

from aes.data.transcript import Usage


def price(model: str, usage: Usage, url: str = "") -> float | None:
    """US dollars, or None where the model or its usage is unknown. Only live calls ask."""
    if usage.input_tokens is None or usage.output_tokens is None or not model:
        return None
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(genai_prices.calc_price(tokens, model).total_price)
    except (LookupError, ValueError):
        return None
