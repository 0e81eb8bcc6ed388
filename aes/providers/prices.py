"""What a call costs, from the price table that genai-prices ships."""

from aes.data.transcript import Usage


def price(model: str, usage: Usage, url: str = "") -> float | None:
    """US dollars, or None where the model or its usage is unknown. Only live calls ask.

    The host's own price comes first. Behind a gateway that the table doesn't know, it is the maker's list price.
    """
    if usage.input_tokens is None or usage.output_tokens is None or not model:
        return None
    import genai_prices

    for host in dict.fromkeys((url or None, None)):
        try:
            tokens = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cache_read_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            cost = float(genai_prices.calc_price(tokens, model, provider_api_url=host).total_price)
        except (LookupError, TypeError, ValueError):
            continue
        # The table also lists models that it has no token prices for.
        return cost if cost or model.endswith(":free") else None
    return None
