"""Images in what a judge is shown. Each is sent as an image, and its place in the text says which it is."""

from collections.abc import Iterable
from typing import Any

from aes.checks.model.prompts import Part


def take_out_images(parts: Iterable[Part]) -> tuple[list[Part], list[str]]:
    """The parts with `[image 1]` and so on in place of images, and the URL of each image."""
    urls: list[str] = []

    def without_images(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [without_images(item) for item in value]
        if not isinstance(value, dict):
            return value
        url = _image_url(value)
        if url is None:
            return {key: without_images(item) for key, item in value.items()}
        if url not in urls:
            urls.append(url)
        return f"[image {urls.index(url) + 1}]"

    return [(tag, without_images(value)) for tag, value in parts], urls


def with_images(text: str, urls: Iterable[str]) -> list[dict[str, Any]]:
    """The content of a message, as `Models.ask` takes it."""
    content: list[dict[str, Any]] = [{"type": "text", "text": text}]
    for number, url in enumerate(urls, 1):
        content.append({"type": "text", "text": f"[image {number}] is:"})
        content.append({"type": "image_url", "image_url": {"url": url}})
    return content


def _image_url(part: dict[str, Any]) -> str | None:
    """For a content part of OpenAI, Anthropic, Gemini, MCP or LangChain. A mere field `image_url` is data."""
    kind = part.get("type")
    if kind in ("image_url", "input_image"):
        holder = part.get("image_url")
    elif kind == "image":
        holder = part.get("source", part)
    else:
        holder = part.get("inline_data") or part.get("inlineData")
    if isinstance(holder, str):
        holder = {"url": holder}
    if not isinstance(holder, dict):
        return None
    media_type = holder.get("media_type") or holder.get("mime_type") or holder.get("mimeType")
    data = holder.get("data") or holder.get("base64")
    url = f"data:{media_type};base64,{data}" if media_type and data else str(holder.get("url"))
    return url if url.startswith(("data:image/", "https://", "http://")) else None
