"""The adapters between HTTP libraries and `capture.http`. Start with `httpx`.

`capture.patches` names the function that wraps each library's method. A wrapper hands the request to `start`, and
gives `respond` three steps: how to play a recorded reply, how to send the request, and how to record the response.
"""
