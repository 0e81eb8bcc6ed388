"""What a call costs, from the price table that genai-prices ships."""

from collections.abc import Mapping
from typing import Any

from aes.core.transcript import Usage

UNPRICED = "unpriced"
"""The unit of a charge for which the table has no rate, such as an image or a faster tier."""

_RATES = {
    "cache_write_1h_tokens": "cache_write_1h_mtok",
    "input_audio_tokens": "input_audio_mtok",
    "output_audio_tokens": "output_audio_mtok",
    "output_image_tokens": "output_image_mtok",
    "web_searches": "web_searches_kcount",
    "storage_searches": "storage_searches_kcount",
}


def price(model: str, usage: Usage, url: str = "", extras: Mapping[str, int] | None = None) -> float | None:
    """US dollars, or None where the model, its usage or the rate of one of `extras` is unknown.

    `extras` counts what is billed at other rates than plain tokens; its tokens are part of `usage` too.
    The host's own price comes first. Behind a gateway that the table doesn't know, it is the maker's list price.
    """
    extras = {unit: number for unit, number in (extras or {}).items() if number}
    if usage.input_tokens is None or usage.output_tokens is None or not model or UNPRICED in extras:
        return None
    import genai_prices

    counts: dict[str, Any] = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    for host in dict.fromkeys((url or None, None)):
        try:
            priced = genai_prices.calc_price(genai_prices.Usage(**counts), model, provider_api_url=host)
            # The table would bill a unit that it has no rate for as a plain token, or not at all.
            if any(getattr(priced.model_price, _RATES[unit], None) is None for unit in extras):
                return None
            if extras:
                priced = genai_prices.calc_price(genai_prices.Usage(**counts, **extras), model, provider_api_url=host)
        except (LookupError, TypeError, ValueError):
            continue
        cost = float(priced.total_price)
        # The table also lists models that it has no token prices for.
        return cost if cost or model.endswith(":free") else None
    return None
